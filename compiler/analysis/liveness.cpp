#include "compiler/analysis/liveness.h"

#include "compiler/analysis/uses.h"

namespace kiln::ir {

namespace {

int64_t words_held(Value value) {
  const bool is_operand =
      comes_from_memory(value) && llvm::all_of(value.getUsers(), llvm::IsaPred<MmaOp, PermuteOp>);
  return is_operand || isa_and_nonnull<SplatOp, IotaOp, BroadcastOp>(value.getDefiningOp())
             ? 0
             : words_in(value);
}

/// `held` words from outside the block are live throughout it.
int64_t most_live_in(Block& block, const Liveness& liveness, int64_t held) {
  DenseMap<Operation*, int64_t> freed;
  const auto define = [&](ValueRange values, Operation* start) {
    for (const Value tile : llvm::make_filter_range(values, is_tile)) {
      held += words_held(tile);
      freed[liveness.getLiveness(&block)->getEndOperation(tile, start)] += words_held(tile);
    }
  };
  if (!block.empty()) define(block.getArguments(), &block.front());
  int64_t most = held;
  for (Operation& op : block) {
    // A loop takes over the registers of its first values.
    int64_t around = held;
    for (const Value operand : op.getOperands())
      if (op.getNumRegions() > 0 && liveness.isDeadAfter(operand, &op))
        around -= words_held(operand);
    for (Region& region : op.getRegions())
      for (Block& inner : region) most = std::max(most, most_live_in(inner, liveness, around));
    define(op.getResults(), &op);
    held -= freed.lookup(&op);
    most = std::max(most, held);
  }
  return most;
}

}  // namespace

ProgramOrder::ProgramOrder(LaunchOp launch) {
  int next = 0;
  launch->walk([&](Operation* op, const WalkStage& stage) {
    if (stage.isBeforeAllRegions()) spans_[op].first = next++;
    if (stage.isAfterAllRegions()) spans_[op].second = next - 1;
  });
}

bool outlives(const Liveness& liveness, Value value, Operation* point) {
  Operation* start = value.getParentBlock()->findAncestorOpInBlock(*point);
  if (!start || (value.getDefiningOp() && !value.getDefiningOp()->isBeforeInBlock(start)))
    return false;
  const auto is_used_in = [&](Region& region) {
    return !region.empty() && liveness.getLiveIn(&region.front()).contains(value);
  };
  // MLIR answers for one block at a time, and does not know that a loop's body runs again.
  for (Operation* op = point;; op = op->getParentOp()) {
    const bool enters = op == point || isa<LoopLikeOpInterface>(op);
    if (!liveness.isDeadAfter(value, op) || (enters && llvm::any_of(op->getRegions(), is_used_in)))
      return true;
    if (op == start) return false;
  }
}

bool is_free_tile(Value tile, DenseMap<Value, bool>& known) {
  if (const auto found = known.find(tile); found != known.end()) return found->second;
  Operation* op = tile.getDefiningOp();
  const bool is_free = op &&
                       (is_elementwise(op) || only_rearranges(op) || isa<SplatOp, IotaOp>(op)) &&
                       llvm::all_of(op->getOperands(),
                                    [&](Value x) { return !is_tile(x) || is_free_tile(x, known); });
  return known[tile] = is_free;
}

int64_t most_live_words(scf::ForOp loop) {
  return most_live_in(*loop.getBody(), Liveness(loop), 0);
}

int64_t most_live_words(LaunchOp launch) {
  return most_live_in(*launch.getBody(), Liveness(launch), 0);
}

}  // namespace kiln::ir
