#include "compiler/schedule/feeds.h"

#include "compiler/analysis/tma.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/padding.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

/// The products that `tile` becomes an operand of, by operations that work on it alone.
void find_products(Value tile, llvm::SmallSetVector<Operation*, 8>& seen) {
  for (OpOperand& use : tile.getUses()) {
    Operation* user = use.getOwner();
    const bool passes_on =
        is_elementwise(user) || isa<PermuteOp, ReshapeOp, BroadcastOp, ExtractOp, ConcatOp>(user);
    auto product = dyn_cast<MmaOp>(user);
    const bool multiplies =
        product && (use.getOperandNumber() < 2 || product.getPositions() == tile);
    if (!(passes_on || multiplies) || !seen.insert(user)) continue;
    if (passes_on)
      for (const Value result : user->getResults()) find_products(result, seen);
  }
}

std::optional<std::string> obstacle_to(LoadOp load, ArrayRef<MmaOp> products) {
  if (!Access::of(load)->global.getConstant()) return std::string(written_tensor);
  if (load->getParentOfType<AfterOp>()) return "it is in the body of an `after`";
  if (has_padding(load) && !load.getIndices().empty()) return "it has both indices and padding";
  if (llvm::any_of(products, [](MmaOp op) { return op.getAsync(); }))
    return "the author schedules its product";
  return std::nullopt;
}

/// Whether two stages with `bytes` more fit, and leave room for staged operands and results.
bool has_room_for(int64_t bytes, ArrayRef<Feed> feeds, LaunchOp launch) {
  const int blocks = std::max<int>(1, launch.getOccupancy());
  int64_t total = 2 * bytes + 2 * epilogue_bytes / blocks;
  for (const Feed& feed : feeds) total += feed.bytes() * (feed.is_innermost(feeds) ? 2 : 1);
  return total <= shared_room(target_of(launch), blocks);
}

/// Whether the producer can have TMA load a tile that is no operand. If so, it joins the slice.
bool take_other_load(LoadOp load, ArrayRef<Feed> feeds, Slice& slice) {
  const Access access = *Access::of(load);
  const bool taken = slice.contains(load.getOperation()) || llvm::any_of(feeds, [&](const Feed& f) {
                       return llvm::is_contained(f.loads, load);
                     });
  return !taken && is_tile(load) && !load->use_empty() && access.global && !load.getNoTma() &&
         TmaFit(access, false).certain() && !obstacle_to(load, {}) && !slice.add(load);
}

/// A tile that an inner loop loads beside its operands, such as their scales or a bias, would stall
/// each iteration. It comes in a stage instead: a small one in the first, and a large one in that
/// of the last product before its first use, so that no stage is held long.
void add_other_loads(Block& block, MutableArrayRef<Feed> feeds, Slice& slice) {
  constexpr int64_t small_bytes = 4096;
  auto loop = dyn_cast<scf::ForOp>(block.getParentOp());
  if (!loop || collect<LoopLikeOpInterface>(loop).size() > 1) return;
  for (LoadOp load : block.getOps<LoadOp>()) {
    const int64_t bytes = 4 * words_in(load);
    if ((bytes > small_bytes && !has_room_for(bytes, feeds, loop->getParentOfType<LaunchOp>())) ||
        !take_other_load(load, feeds, slice))
      continue;
    Operation* use = span_in(block, llvm::to_vector(load->getUsers())).first;
    Feed* own = nullptr;
    for (Feed& feed : feeds)
      if (feed.block() == &block &&
          (!own || (bytes > small_bytes &&
                    block.findAncestorOpInBlock(*feed.products.front())->isBeforeInBlock(use))))
        own = &feed;
    own->loads.push_back(load);
    llvm::sort(own->loads, [](LoadOp a, LoadOp b) { return a->isBeforeInBlock(b); });
  }
}

}  // namespace

bool Feed::is_innermost(ArrayRef<Feed> others) const {
  return loop() && llvm::none_of(others, [&](const Feed& other) {
           return other.loop() && loop()->isProperAncestor(other.loop());
         });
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

SmallVector<Feed> find_feeds(Operation* scope, Slice& slice) {
  SmallVector<Feed> feeds;
  DenseMap<Operation*, size_t> places;
  for (MmaOp op : collect<MmaOp>(scope)) places.try_emplace(op, places.size());
  for (LoadOp load : places.empty() ? SmallVector<LoadOp>() : collect<LoadOp>(scope)) {
    if (!is_tile(load) || !Access(load.getWindow()).global) continue;
    llvm::SmallSetVector<Operation*, 8> users;
    find_products(load, users);
    SmallVector<MmaOp, 2> products;
    for (Operation* user : users)
      if (places.contains(user)) products.push_back(cast<MmaOp>(user));
    llvm::sort(products, [&](MmaOp a, MmaOp b) { return places[a] < places[b]; });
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
  for (Block* block : innermost_blocks(feeds)) add_other_loads(*block, feeds, slice);
  return feeds;
}

Feed find_epilogue(ArrayRef<Feed> feeds, Slice& slice) {
  Operation* op = nullptr;
  for (const Feed& feed : feeds)
    if (feed.is_innermost(feeds)) op = feed.loop();
  Feed epilogue;
  while (op && (op = op->getNextNode()))
    if (auto load = dyn_cast<LoadOp>(op); load && take_other_load(load, feeds, slice))
      epilogue.loads.push_back(load);
  return epilogue;
}

SmallVector<Feed> quietly_find_feeds(Operation* scope) {
  const ScopedDiagnosticHandler unexplained(scope->getContext(), [](Diagnostic&) {});
  Slice slice(scope);
  return find_feeds(scope, slice);
}

bool are_all_tma(ArrayRef<Feed> feeds) {
  return llvm::all_of(feeds, [](const Feed& feed) {
    return llvm::all_of(feed.loads, [](LoadOp load) {
      return !load.getNoTma() && TmaFit(*Access::of(load), false).certain();
    });
  });
}

llvm::SmallSetVector<Block*, 2> innermost_blocks(ArrayRef<Feed> feeds) {
  llvm::SmallSetVector<Block*, 2> blocks;
  for (const Feed& feed : feeds)
    if (feed.is_innermost(feeds)) blocks.insert(feed.block());
  return blocks;
}

bool can_hold(LoadOp load) {
  return llvm::all_of(load->getUses(), [&](OpOperand& use) {
    auto loop = use.getOwner()->getParentOfType<LoopLikeOpInterface>();
    return isa<MmaOp>(use.getOwner()) && use.getOperandNumber() == 0 && loop &&
           loop.isDefinedOutsideOfLoop(load);
  });
}

// Where rows are too few to share out, several warps hold each.
int64_t words_to_hold(Value tile) {
  auto load = tile.getDefiningOp<LoadOp>();
  const bool is_left = load && can_hold(load);
  return words_in(tile) *
         (is_left ? std::max<int64_t>(1, 16 * Team(load).warps / shape_of(tile)[0]) : 1);
}

}  // namespace kiln::ir
