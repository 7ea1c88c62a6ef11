// Moves the body of each `after` to the first point where its operand is known to be done. In a
// loop that is the next iteration, so that one product is always running:
//
//   scf.for ... iter_args(%old) {              scf.for ... iter_args(%old, %old_slot, %any) {
//     %new = kiln.mma async ..., %old     =>     %new = kiln.mma async ..., %old
//     kiln.after %new { arrive %slot }           kiln.after %old {placed}
//                                                scf.if %any { arrive %old_slot }

#include "compiler/ir/facts.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/carried.h"
#include "compiler/schedule/overlap_products.h"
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

/// Runs the body of each iteration in the next that reaches it, and the last one's after the loop.
/// The loop carries what the body needs, and whether there is a body to run.
void delay(AfterOp after, scf::ForOp loop, size_t position) {
  OpBuilder builder(loop);
  const Location where = after.getLoc();
  llvm::SetVector<Value> used;
  getUsedValuesDefinedAbove(after.getRegion(), used);
  SmallVector<Value> current{arith::ConstantIntOp::create(builder, where, 1, 1)};
  SmallVector<Value> initial{arith::ConstantIntOp::create(builder, where, 0, 1)};
  for (Value value : used) {
    if (loop.isDefinedOutsideOfLoop(value)) continue;
    if (!value.getType().isIntOrFloat())
      fail(after, "after: the body may use only scalars from its loop");
    current.push_back(value);
    initial.push_back(
        arith::ConstantOp::create(builder, where, builder.getZeroAttr(value.getType())));
  }
  Carried previous;
  const auto emit_previous = [&](Value pending) {
    const SmallVector<Value> earlier =
        previous.read(builder, where, ValueRange(current).getTypes());
    IRMapping values;
    values.map(llvm::drop_begin(current), llvm::drop_begin(earlier));
    emit(builder, after, pending, earlier.front(), values);
  };
  builder.setInsertionPoint(after);
  emit_previous(loop.getRegionIterArgs()[position]);
  previous.write(builder, where, current);
  // What cannot block, such as passing a turn on, need not wait for the last product.
  Operation* next = loop->getNextNode();
  while (next && next->getNextNode() && next->getNumRegions() == 0 &&
         (isa<ArriveOp>(next) ||
          (isMemoryEffectFree(next) && llvm::none_of(next->getOperands(), is_tile))))
    next = next->getNextNode();
  if (next)
    builder.setInsertionPoint(next);
  else
    builder.setInsertionPointAfter(loop);
  emit_previous(loop.getResult(position));
  previous.resolve(*loop->getBlock(), initial);
}

void place(AfterOp after) {
  OpBuilder builder(after);
  IRMapping same;
  Value pending = after.getPending();
  auto product = pending.getDefiningOp<MmaOp>();
  if (product && !product.getAsync()) return emit(builder, after, Value(), Value(), same);

  for (Operation* next = after->getNextNode(); next; next = next->getNextNode()) {
    if (auto wait = dyn_cast<WaitOp>(next); wait && wait.getPending() == pending) {
      builder.setInsertionPointAfter(wait);
      return emit(builder, after, Value(), Value(), same);
    }
  }
  Operation* around = after->getParentOp();
  while (after.getPatient() && isa<scf::IfOp>(around)) around = around->getParentOp();
  if (auto loop = dyn_cast<scf::ForOp>(around)) {
    const ValueRange yielded = loop.getYieldedValues();
    const bool same_block = pending.getParentBlock() == after->getBlock();
    const auto found =
        llvm::find(yielded, same_block ? passed_out_to(loop.getBody(), pending) : Value());
    if (found != yielded.end()) return delay(after, loop, found - yielded.begin());
  }
  emit(builder, after, pending, Value(), same);
}

}  // namespace

void place_deferred(LaunchOp launch) {
  for (AfterOp after : collect<AfterOp>(launch)) {
    if (after.getPlaced()) continue;
    place(after);
    after.erase();
  }
  pair_iterations(launch);
}

}  // namespace kiln::ir
