#include "compiler/analysis/cost.h"

#include "compiler/analysis/uses.h"

namespace kiln::ir {

namespace {

/// A barrier, with the wait for the slowest warp.
constexpr int64_t barrier_cost = 32;

int64_t registers_in(ValueRange values) {
  int64_t most = 0;
  for (const Value tile : llvm::make_filter_range(values, is_tile))
    most = std::max(most, Distribution(tile.getType()).register_count());
  return most;
}

int64_t cost_of_combining(Operation* op) {
  const Distribution tile(op->getOperand(0).getType());
  const int axis = static_cast<int>(op->getAttrOfType<IntegerAttr>("axis").getInt());
  int64_t cost = tile.register_count();
  for (const PlacedDigit& digit : tile.digits_on(axis))
    if (digit.within_warp())
      cost += 4 * registers_in(op->getResults()) * llvm::Log2_64_Ceil(digit.extent);
  for (const SharedStep& step : shared_steps(tile, axis, isa<ScanOp>(op)))
    cost += barrier_cost + 2 * step.items * step.digit.extent;
  return cost * op->getNumResults();
}

}  // namespace

int64_t frequency_of(Operation* op) {
  int64_t count = 1;
  while ((op = op->getParentOfType<LoopLikeOpInterface>()) && count < 4096) count *= 8;
  return count;
}

LayoutCost::LayoutCost(LaunchOp launch) {
  launch.walk([&](Operation* op) {
    const auto in = [&] { return registers_in(op->getOperands()); };
    const auto out = [&] { return registers_in(op->getResults()); };
    if (crosses_threads(op))
      exchanges += frequency_of(op) * (barrier_cost + in() + out());
    else if (isa<ReduceOp, ScanOp>(op))
      total += frequency_of(op) * cost_of_combining(op);
    else if (is_elementwise(op) || isa<LoadOp, StoreOp, AtomicOp>(op))
      total += frequency_of(op) * std::max(in(), out());
  });
  total += exchanges;
}

}  // namespace kiln::ir
