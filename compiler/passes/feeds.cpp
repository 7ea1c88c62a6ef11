#include "kiln/compiler/passes/feeds.h"

#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/passes.h"

namespace kiln::ir {

namespace {

bool is_in_launch(Operation* op) { return op && op->getParentOfType<LaunchOp>(); }

bool reads_constant_memory(LoadOp load) {
  GlobalOp tensor = Access(load.getWindow()).global;
  return tensor && is_constant(tensor, load->getParentOfType<LaunchOp>());
}

/// The products that `tile` becomes a factor of, by operations that work on it alone.
void find_products(Value tile, llvm::SmallSetVector<Operation*, 8>& seen) {
  for (OpOperand& use : tile.getUses()) {
    Operation* user = use.getOwner();
    const bool passes_on = user->hasTrait<OpTrait::Elementwise>() ||
                           isa<PermuteOp, ReshapeOp, BroadcastOp, ExtractOp, ConcatOp>(user);
    if (!(passes_on || (isa<MmaOp>(user) && use.getOperandNumber() != 2)) || !seen.insert(user))
      continue;
    if (passes_on)
      for (const Value result : user->getResults()) find_products(result, seen);
  }
}

std::optional<std::string> obstacle_to(LoadOp load, ArrayRef<MmaOp> products) {
  if (!reads_constant_memory(load))
    return "the launch also writes to this tensor, or waits for a flag from outside";
  if (load.getPadding() && !matchPattern(load.getPadding(), m_PosZeroFloat()) &&
      !matchPattern(load.getPadding(), m_Zero()))
    return "its padding is not zero";
  if (llvm::any_of(products, [](MmaOp op) { return op.getAsync(); }))
    return "the author schedules its product";
  return std::nullopt;
}

/// A small tile that an inner loop loads beside its factors, such as their scales, would stall each
/// trip. It comes in their stage instead.
void add_riders(Feed& feed, ArrayRef<Feed> feeds, Slice& slice) {
  constexpr int64_t most_bytes = 4096;
  auto loop = dyn_cast<scf::ForOp>(feed.block()->getParentOp());
  if (!loop || collect<scf::ForOp>(loop).size() > 1) return;
  for (LoadOp load : feed.block()->getOps<LoadOp>()) {
    const Access access = *Access::of(load);
    const bool taken =
        slice.contains(load.getOperation()) ||
        llvm::any_of(feeds, [&](const Feed& f) { return llvm::is_contained(f.loads, load); });
    if (!taken && is_tile(load) && access.global && !load.getNoTma() &&
        product(access.shape) * access.bytes <= most_bytes && tma_axes(access) &&
        !obstacle_to(load, {}) && !slice.add(load))
      feed.loads.push_back(load);
  }
  llvm::sort(feed.loads, [](LoadOp a, LoadOp b) { return a->isBeforeInBlock(b); });
}

}  // namespace

std::optional<std::string> Slice::add(Operation* op) {
  Slice larger = *this;
  larger.need_control(op->getParentOp());
  for (const Value operand : op->getOperands()) larger.need(operand);
  if (larger.obstacle_) return larger.obstacle_;
  *this = std::move(larger);
  return std::nullopt;
}

void Slice::need_control(Operation* op) {
  if (isa<LaunchOp>(op) || !ops_.insert(op).second) return;
  if (!isa<scf::ForOp, scf::IfOp>(op)) obstacle_ = "it depends on a loop that has a leave_if";
  for (const Value operand : op->getOperands().take_front(isa<scf::ForOp>(op) ? 3 : 1))
    need(operand);
  need_control(op->getParentOp());
}

void Slice::need(Value value) {
  Operation* op =
      isa<OpResult>(value) ? value.getDefiningOp() : value.getParentBlock()->getParentOp();
  if (obstacle_ || !is_in_launch(op) || !values_.insert(value).second) return;
  if (isa<scf::SCFDialect>(op->getDialect())) {
    need_control(op);
    auto loop = dyn_cast<scf::ForOp>(op);
    if (obstacle_ || (loop && value == loop.getInductionVar())) return;
    const unsigned index = isa<OpResult>(value) ? cast<OpResult>(value).getResultNumber()
                                                : cast<BlockArgument>(value).getArgNumber() - 1;
    need(op->getResult(index));
    if (loop) need(loop.getInitArgs()[index]);
    if (loop) need(loop.getRegionIterArgs()[index]);
    for (Region& region : op->getRegions()) need(region.front().getTerminator()->getOperand(index));
    return;
  }
  auto load = dyn_cast<LoadOp>(op);
  if (load ? !reads_constant_memory(load)
           : !isMemoryEffectFree(op) || op->getNumRegions() > 0 || isa<ArrangeOp, AssembleOp>(op))
    obstacle_ = "its place depends on what " + describe(op->getLoc()) + " computes";
  ops_.insert(op);
  need_control(op->getParentOp());
  for (const Value operand : op->getOperands()) need(operand);
}

void Slice::repeat(OpBuilder& builder, Block& block, IRMapping& values, Visitor visit) const {
  for (Operation& op : block) {
    if (contains(&op)) {
      if (op.getNumRegions() > 0)
        repeat_control(builder, &op, values, visit);
      else
        builder.clone(op, values);
    }
    visit(builder, &op, values);
  }
}

void Slice::repeat_control(OpBuilder& builder, Operation* op, IRMapping& values,
                           Visitor visit) const {
  const auto kept = llvm::filter_to_vector(op->getResults(), [&](Value v) { return contains(v); });
  const auto mapped = [&](ValueRange all) {
    return llvm::map_to_vector(kept, [&](OpResult result) {
      return values.lookupOrDefault(all[result.getResultNumber()]);
    });
  };
  const auto operand = [&](int index) { return values.lookupOrDefault(op->getOperand(index)); };
  Operation* copy = nullptr;
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    auto twin = scf::ForOp::create(builder, op->getLoc(), operand(0), operand(1), operand(2),
                                   mapped(loop.getInitArgs()),
                                   [](OpBuilder&, Location, Value, ValueRange) {});
    values.map(loop.getInductionVar(), twin.getInductionVar());
    for (auto [result, argument] : llvm::zip(kept, twin.getRegionIterArgs()))
      values.map(loop.getRegionIterArgs()[result.getResultNumber()], argument);
    copy = twin;
  } else {
    const auto types = llvm::map_to_vector(kept, [](Value v) { return v.getType(); });
    copy = scf::IfOp::create(builder, op->getLoc(), types, operand(0), true, true);
  }
  for (auto [from, to] : llvm::zip(op->getRegions(), copy->getRegions())) {
    OpBuilder inside = OpBuilder::atBlockEnd(&to.front());
    if (!from.empty()) repeat(inside, from.front(), values, visit);
    scf::YieldOp::create(
        inside, op->getLoc(),
        from.empty() ? SmallVector<Value>() : mapped(from.front().getTerminator()->getOperands()));
  }
  values.map(kept, copy->getResults());
}

int64_t Feed::bytes() const {
  int64_t total = 0;
  for (LoadOp load : loads) {
    const int64_t size = product(shape_of(load)) * bytes_of(getElementTypeOrSelf(load.getType()));
    // A swizzle's pattern starts on 1024 bytes, and a single line has none.
    const bool is_line = llvm::is_contained(shape_of(load), product(shape_of(load)));
    total += round_up(size, is_line ? 128 : 1024);
  }
  return total;
}

SmallVector<Feed> find_feeds(LaunchOp launch, Slice& slice) {
  SmallVector<Feed> feeds;
  const SmallVector<MmaOp> all_products = collect<MmaOp>(launch);
  for (LoadOp load : collect<LoadOp>(launch)) {
    if (!is_tile(load) || !Access(load.getWindow()).global) continue;
    llvm::SmallSetVector<Operation*, 8> users;
    find_products(load, users);
    const auto products =
        llvm::filter_to_vector<2>(all_products, [&](MmaOp op) { return users.contains(op); });
    if (products.empty()) continue;
    std::optional<std::string> obstacle = obstacle_to(load, products);
    if (!obstacle) obstacle = slice.add(load);
    if (obstacle) {
      explain(load, "load not pipelined: " + *obstacle);
      continue;
    }
    auto* feed = llvm::find_if(feeds, [&](Feed& f) {
      return f.block() == load->getBlock() && llvm::is_contained(f.products, products.front());
    });
    (feed == feeds.end() ? feeds.emplace_back(Feed{{}, products}) : *feed).loads.push_back(load);
  }
  for (Feed& feed : feeds) add_riders(feed, feeds, slice);
  return feeds;
}

bool is_reached_alike(Operation* op) {
  for (op = op->getParentOp(); !isa<LaunchOp, RoleOp>(op); op = op->getParentOp())
    if (!llvm::all_of(op->getOperands().take_front(isa<scf::ForOp>(op) ? 3 : 1),
                      is_same_in_cluster))
      return false;
  return true;
}

bool is_same_in_cluster(Value value) {
  llvm::SetVector<Value> needed;
  needed.insert(value);
  for (size_t next = 0; next < needed.size(); ++next) {
    Operation* op = needed[next].getDefiningOp();
    if (!op) {
      auto loop = dyn_cast<scf::ForOp>(Value(needed[next]).getParentBlock()->getParentOp());
      if (!loop || needed[next] != loop.getInductionVar()) return false;
      needed.insert_range(std::array{loop.getLowerBound(), loop.getStep()});
      continue;
    }
    if (!is_in_launch(op)) continue;
    if (auto id = dyn_cast<IdOp>(op); id && id.getId() != Id::block_y && id.getId() != Id::block_z)
      return false;
    if (op->getNumRegions() > 0 || !(isMemoryEffectFree(op) || isa<LoadOp>(op))) return false;
    if (isa<arith::DivSIOp>(op)) {
      Value dividend = op->getOperand(0);
      if (auto widened = dividend.getDefiningOp<arith::ExtSIOp>()) dividend = widened.getIn();
      auto id = dividend.getDefiningOp<IdOp>();
      const int64_t cluster = op->getParentOfType<LaunchOp>().getCluster();
      if (id && id.getId() == Id::block_x &&
          constant_of(op->getOperand(1)).value_or(1) % cluster == 0)
        continue;
    }
    needed.insert_range(op->getOperands());
  }
  return true;
}

}  // namespace kiln::ir
