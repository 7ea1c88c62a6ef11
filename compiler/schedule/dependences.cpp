#include "compiler/schedule/dependences.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/liveness.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/math.h"
#include "compiler/schedule/overlap_products.h"
#include "mlir/Transforms/RegionUtils.h"
#include "runtime/dtype.h"

namespace kiln::ir {

namespace {

using Kind = modulo::Edge::Kind;

/// The graph's algorithms take time that grows with the square of this.
constexpr size_t most_nodes = 512;

/// Whether it is a multiplication that becomes part of the addition after it.
bool is_fused(Operation* op) {
  return isa<arith::MulFOp>(op) && !op->hasAttr(rounding_attribute) && op->hasOneUse() &&
         isa<arith::AddFOp, arith::SubFOp>(*op->user_begin());
}

/// Whether it widens a loaded tile only to add it to another, which goes an element at a time.
bool widens_load(Operation* op) {
  return isa<arith::ExtFOp>(op) && op->hasOneUse() && op->getOperand(0).getDefiningOp<LoadOp>() &&
         isa<arith::AddFOp, arith::SubFOp>(*op->user_begin());
}

/// In one thread. Its share of a product has two rows, so it holds two of a value for each row.
int64_t share_of(int64_t count, Operation* op) {
  return std::max<int64_t>(2, ceil_div(count, Team(op).threads()));
}

bool stays_in_memory(Value operand, bool hold) {
  auto load = operand.getDefiningOp<LoadOp>();
  return comes_from_memory(operand) && !(hold && load && can_hold(load));
}

/// Whether its result is a sum that the loop only adds to, or seldom scales.
bool stays_in_tensor_memory(Operation* op) {
  const auto goes_on = [](OpOperand& use) {
    return isa<scf::YieldOp>(use.getOwner()) ||
           (isa<MmaOp>(use.getOwner()) && use.getOperandNumber() == 2);
  };
  auto product = dyn_cast<MmaOp>(op);
  if (!target_of(op).tensor_memory || !llvm::all_of(op->getUses(), goes_on)) return false;
  if (!product && !op->hasAttr(mostly_one_attribute)) return false;
  Value earlier = product ? product.getAccumulator() : op->getOperand(0);
  if (Operation* source = earlier.getDefiningOp()) return stays_in_tensor_memory(source);
  return earlier.hasOneUse();
}

double tensor_cycles(MmaOp op, bool hold, const Rates& rates) {
  const auto bytes = static_cast<double>(size_of(dtype_named(op.getDtype()).value_or(f32)));
  const double rows = static_cast<double>(shape_of(op)[0]) / std::max(1, Team(op).warps / 4);
  const auto depth = static_cast<double>(shape_of(op.getB())[0]);
  const auto columns = static_cast<double>(shape_of(op)[1]);
  const double left =
      stays_in_memory(op.getA(), hold) ? rows * depth * bytes / rates.shared_bytes : 0;
  const double right = rows / (target_of(op).tensor_memory ? 128 : 64) * depth * columns * bytes /
                       rates.shared_bytes;
  // Even where there is time to read the left operand, that takes a little from other accesses.
  return std::max(rows * depth * columns * bytes / rates.tensor_flops, left + right) + left / 8;
}

void add_cost(modulo::Node& node, Operation* op, double often, bool hold, const Rates& rates) {
  int64_t elements = 0;
  for (const Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    if (is_tile(value)) elements = std::max(elements, share_of(product(shape_of(value)), op));
  const double count = often * static_cast<double>(elements);
  const auto rounding = op->getAttrOfType<StringAttr>(rounding_attribute);
  if (auto product = dyn_cast<MmaOp>(op)) {
    node.tensor += tensor_cycles(product, hold, rates);
  } else if (isa<ReduceOp, ScanOp>(op)) {
    node.issue += count * op->getNumResults();
    if (op->getResult(0).hasOneUse() && !only_rearranges(*op->user_begin()))
      node.latency += often * 2 * rates.shuffle_latency;
  } else if (const std::optional<Access> access = Access::of(op)) {
    node.issue += count / 2;
    if (access->global && !isa<StoreOp>(op)) node.latency += often * rates.load_latency;
  } else if (isa<arith::DivFOp, MapOp>(op) ||
             (isa<math::MathDialect>(op->getDialect()) && !isa<math::AbsFOp, math::FmaOp>(op))) {
    node.special += count * rates.special_cycles;
    node.issue += count * (rounding && rounding == "approximate" ? 1 : 8);
  } else if (is_elementwise(op)) {
    if (!is_fused(op)) node.issue += op->hasAttr(mostly_one_attribute) ? count / 8 : count;
  } else if (isa<RegionBranchOpInterface>(op)) {
    // A branch in a loop is mostly for its edges.
    for (Region& region : op->getRegions())
      for (Operation& inner : region.getOps()) add_cost(node, &inner, often / 8, hold, rates);
  }
}

/// Whether it may not pass another such operation.
bool keeps_order(Operation* op) {
  return llvm::any_of(collect<Operation*>(op), [](Operation* inner) {
    if (auto load = dyn_cast<LoadOp>(inner)) {
      GlobalOp tensor = Access(load.getWindow()).global;
      return tensor && !tensor.getConstant();
    }
    return inner->getNumRegions() == 0 && !isMemoryEffectFree(inner) && !isa<MmaOp>(inner);
  });
}

/// The values from before a loop that are used in it or after it.
llvm::SetVector<Value> live_throughout(scf::ForOp loop) {
  llvm::SetVector<Value> live;
  getUsedValuesDefinedAbove(loop.getRegion(), live);
  for (Operation* at = loop; !isa<LaunchOp>(at); at = at->getParentOp()) {
    Block* block = at->getBlock();
    SmallVector<Value> earlier(block->getArguments());
    for (Operation* op = at->getPrevNode(); op; op = op->getPrevNode())
      llvm::append_range(earlier, op->getResults());
    for (const Value value : earlier)
      if (llvm::any_of(value.getUsers(), [&](Operation* user) {
            return at->isBeforeInBlock(block->findAncestorOpInBlock(*user));
          }))
        live.insert(value);
  }
  return live;
}

/// A row that is broadcast over a product's rows takes far more than its share, since a thread has
/// every fourth column. Short ones fit in the spare registers, unless an operand is held there.
int registers_for_rows(Block& block, bool counts_short) {
  int64_t total = 0;
  DenseMap<Value, bool> free_tiles;
  for (BroadcastOp op : block.getOps<BroadcastOp>()) {
    const int64_t columns = shape_of(op.getSource()).back();
    if (columns > (counts_short ? 1 : 64) && product(shape_of(op.getSource())) == columns &&
        !is_free_tile(op.getSource(), free_tiles))
      total += words_in(op.getSource()) / 4;
  }
  return static_cast<int>(total);
}

bool can_move(Operation* op, Block* block) {
  if (auto product = dyn_cast<MmaOp>(op))
    return op->getBlock() == block && !product.getAsync() && !product.getAtom();
  if (auto ptx = dyn_cast<PtxOp>(op)) return ptx.getEffect() <= PtxEffect::index;
  if (isa<StoreOp, AtomicOp>(op)) return Access::of(op)->global && op->use_empty();
  return isMemoryEffectFree(op) || is_control(op) || isa<LoadOp, CheckOp>(op);
}

}  // namespace

Dependences::Dependences(Block& block, ArrayRef<Feed> feeds, bool hold) : block_(&block) {
  for (const Feed& feed : feeds)
    for (LoadOp load : feed.loads) stages_[load] = &feed;
  for (AcquireOp acquire : block.getOps<AcquireOp>()) stages_[acquire] = acquire;
  // Parts of a loaded tile will be read from its stage too.
  for (Operation& op : block) {
    const void* stage =
        isa<ExtractOp, PermuteOp>(op) ? stages_.lookup(op.getOperand(0).getDefiningOp()) : nullptr;
    if (stage) stages_[&op] = stage;
  }
  const Rates rates = rates_of(target_of(block.getParentOp()));
  DenseMap<Value, bool> free_tiles;
  const auto is_cheap = [&](Operation* op) {
    return isMemoryEffectFree(op) && op->getNumRegions() == 0 &&
           (only_rearranges(op) || isa<arith::BitcastOp>(op) || is_fused(op) || widens_load(op) ||
            llvm::all_of(op->getResults(), [&](Value result) {
              return !is_tile(result) || is_free_tile(result, free_tiles);
            }));
  };
  // What only finds the operands of stages is the producer's work.
  DenseSet<Operation*> needed{block.getTerminator()};
  for (Operation& op : llvm::reverse(block))
    if (!stages_.contains(&op) &&
        (needed.contains(&op) || isa<MmaOp>(op) || !wouldOpBeTriviallyDead(&op))) {
      needed.insert(&op);
      // Block scales are fetched while earlier products run, so they count as cheap.
      auto product = dyn_cast<MmaOp>(op);
      for (const Value input : inputs_of(&op))
        if (!product || !llvm::is_contained(product.getScales(), input))
          needed.insert(input.getDefiningOp());
    }
  for (Operation& op : block.without_terminator()) {
    const bool is_yielded = llvm::is_contained(op.getUsers(), block.getTerminator());
    if (!is_yielded && (stages_.contains(&op) || is_cheap(&op) || !needed.contains(&op))) continue;
    numbers_[&op] = static_cast<int>(ops.size());
    ops.push_back(&op);
    modulo::Node& node = graph.nodes.emplace_back();
    add_cost(node, &op, 1, hold, rates);
    for (const Value result : op.getResults())
      node.registers.push_back(is_tile(result) && !stays_in_tensor_memory(&op)
                                   ? static_cast<int>(share_of(words_in(result), &op))
                                   : 0);
    if (auto product = dyn_cast<MmaOp>(op)) {
      products.push_back(product);
      SmallVector<MmaOp, 2> chain = chain_of(product);
      const Value start = chain.front().getAccumulator();
      node.runs_on = chain.back()->hasOneUse() &&
                     *chain.back()->user_begin() == block.getTerminator() && start.hasOneUse() &&
                     !start.getDefiningOp() &&
                     llvm::all_of(chain, [](MmaOp each) { return comes_from_memory(each.getA()); });
    }
  }
  int last_ordered = -1;
  for (int node = 0; node < std::ssize(ops); ++node) {
    auto product = dyn_cast<MmaOp>(ops[node]);
    DenseSet<Value> seen;
    for (const Value input : inputs_of(ops[node])) {
      const bool accumulates = product && input == product.getAccumulator() &&
                               llvm::count(product->getOperands(), input) == 1;
      connect(input, {.to = node, .kind = accumulates ? Kind::accumulator : Kind::operand}, seen);
    }
    if (!keeps_order(ops[node])) continue;
    keep_together(this, node);
    if (last_ordered >= 0) graph.edges.push_back({last_ordered, node, 0, Kind::order});
    last_ordered = node;
  }
  if (!loop()) return;
  // A lone product's result frees registers as it is used, and they can take the row.
  if (products.size() > 1) outside_registers = registers_for_rows(block, hold);
  for (const Value tile : live_throughout(loop()))
    if (is_tile(tile) && !is_free_tile(tile, free_tiles) &&
        !(stays_in_memory(tile, hold) &&
          llvm::all_of(tile.getUsers(), llvm::IsaPred<MmaOp, PermuteOp>)))
      outside_registers += static_cast<int>(share_of(words_to_hold(tile), &block.front()));
}

std::string Dependences::obstacle() const {
  if (ops.size() > most_nodes) return "the loop is too long";
  for (Operation& top : *block_) {
    if (isa<AcquireOp>(top)) continue;
    for (Operation* op : collect<Operation*>(&top))
      if (!can_move(op, block_)) return "what " + describe(op->getLoc()) + " does cannot move";
  }
  return "";
}

SmallVector<Value> Dependences::inputs_of(Operation* op) const {
  return llvm::filter_to_vector(all_inputs_of(op),
                                [&](Value x) { return x.getParentBlock() == block_; });
}

/// Follows `value` back to the nodes that it comes from.
void Dependences::connect(Value value, modulo::Edge edge, DenseSet<Value>& seen) {
  if (value.getParentBlock() != block_ || !seen.insert(value).second) return;
  Operation* op = value.getDefiningOp();
  if (!op) {
    ++edge.distance;
    DenseSet<Value> earlier;
    OpOperand* yielded =
        loop() ? loop().getTiedLoopYieldedValue(cast<BlockArgument>(value)) : nullptr;
    // Arguments that only pass values round among themselves come from no node.
    if (yielded && std::cmp_less_equal(edge.distance, block_->getNumArguments()))
      connect(yielded->get(), edge, earlier);
  } else if (is_node(op)) {
    edge.from = numbers_.at(op);
    edge.result = static_cast<int>(cast<OpResult>(value).getResultNumber());
    graph.edges.push_back(edge);
  } else if (stages_.contains(op)) {
    keep_together(stages_.at(op), edge.to);
  } else {
    // Whatever lies between two products needs the first to have ended.
    if (edge.kind == Kind::accumulator) edge.kind = Kind::operand;
    for (const Value operand : op->getOperands()) connect(operand, edge, seen);
  }
}

void Dependences::keep_together(const void* group, int node) {
  const int first = first_of_group_.try_emplace(group, node).first->second;
  graph.edges.push_back({first, node, 0, Kind::same_stage});
  graph.edges.push_back({node, first, 0, Kind::same_stage});
}

}  // namespace kiln::ir
