#include "kiln/compiler/ir/facts.h"
#include "kiln/compiler/passes/pair_trips.h"
#include "kiln/compiler/passes/passes.h"
#include "mlir/Transforms/RegionUtils.h"

namespace kiln::ir {

namespace {

/// Waits for `pending` without reading it, then runs a copy of `after`'s body if `condition` holds.
void emit(OpBuilder& builder, AfterOp after, Value pending, Value condition, IRMapping& values) {
  const Location where = after.getLoc();
  if (pending) AfterOp::create(builder, where, pending, true).getRegion().emplaceBlock();
  const OpBuilder::InsertionGuard guard(builder);
  if (condition)
    builder.setInsertionPointToStart(scf::IfOp::create(builder, where, condition).thenBlock());
  for (Operation& op : *after.getBody()) builder.clone(op, values);
}

/// Runs the body for each iteration in the next one, and for the last after the loop. The loop
/// carries what the body needs, and whether there is an earlier iteration.
void delay(AfterOp after, scf::ForOp loop, size_t position) {
  IRRewriter rewriter(loop);
  const Location where = after.getLoc();
  llvm::SetVector<Value> used;
  getUsedValuesDefinedAbove(after.getRegion(), used);
  SmallVector<Value> carried{arith::ConstantIntOp::create(rewriter, where, 1, 1)};
  SmallVector<Value> initial{arith::ConstantIntOp::create(rewriter, where, 0, 1)};
  for (Value value : used) {
    if (loop.isDefinedOutsideOfLoop(value)) continue;
    if (!value.getType().isIntOrFloat())
      fail(after, "after: the body may use only scalars from its loop");
    carried.push_back(value);
    initial.push_back(
        arith::ConstantOp::create(rewriter, where, rewriter.getZeroAttr(value.getType())));
  }
  const size_t count = carried.size();
  auto longer = cast<scf::ForOp>(**loop.replaceWithAdditionalYields(
      rewriter, initial, false,
      [&](OpBuilder&, Location, ArrayRef<BlockArgument>) { return carried; }));
  // Block arguments were replaced along with the loop.
  const ValueRange current = longer.getYieldedValues().take_back(count);
  auto emit_with = [&](Value pending, ValueRange previous) {
    IRMapping values;
    values.map(current.drop_front(), previous.drop_front());
    emit(rewriter, after, pending, previous.front(), values);
  };
  rewriter.setInsertionPoint(after);
  emit_with(longer.getRegionIterArgs()[position], longer.getRegionIterArgs().take_back(count));
  // What cannot block, such as passing a turn on, need not wait for the last product.
  Operation* next = longer->getNextNode();
  while (next && next->getNextNode() && next->getNumRegions() == 0 &&
         (isa<ArriveOp>(next) ||
          (isMemoryEffectFree(next) && llvm::none_of(next->getOperands(), is_tile))))
    next = next->getNextNode();
  if (next)
    rewriter.setInsertionPoint(next);
  else
    rewriter.setInsertionPointAfter(longer);
  emit_with(longer.getResult(position), longer.getResults().take_back(count));
}

void place(AfterOp after) {
  OpBuilder builder(after);
  IRMapping same;
  const Value pending = after.getPending();
  auto product = pending.getDefiningOp<MmaOp>();
  if (product && !product.getAsync()) return emit(builder, after, Value(), Value(), same);

  for (Operation* next = after->getNextNode(); next; next = next->getNextNode()) {
    if (auto wait = dyn_cast<WaitOp>(next); wait && wait.getPending() == pending) {
      builder.setInsertionPointAfter(wait);
      return emit(builder, after, Value(), Value(), same);
    }
  }
  if (auto loop = dyn_cast<scf::ForOp>(after->getParentOp())) {
    const ValueRange yielded = loop.getYieldedValues();
    const auto found = llvm::find(yielded, pending);
    if (found != yielded.end()) return delay(after, loop, found - yielded.begin());
  }
  emit(builder, after, pending, Value(), same);
}

}  // namespace

void place_afters(LaunchOp launch) {
  for (AfterOp after : collect<AfterOp>(launch)) {
    if (after.getPlaced()) continue;
    place(after);
    after.erase();
  }
  for (scf::ForOp loop : collect<scf::ForOp>(launch))
    if (loop->removeAttr(paired_trips_attribute)) pair_trips(loop);
}

}  // namespace kiln::ir
