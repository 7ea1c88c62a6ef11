// Moves the body of each `after` to the first point where its operand is known to be done. In a
// loop that is the next iteration, so that one product is always running:
//
//   scf.for ... iter_args(%old) {              scf.for ... iter_args(%old, %old_slot, %any) {
//     %new = kiln.mma async ..., %old     =>     %new = kiln.mma async ..., %old
//     kiln.after %new { arrive %slot }           kiln.after %old {placed}
//                                                scf.if %any { arrive %old_slot }

#include "compiler/passes/passes.h"
#include "compiler/schedule/carried.h"
#include "compiler/schedule/overlap_products.h"
#include "mlir/Transforms/RegionUtils.h"

namespace kiln::ir {

namespace {

/// Waits for `pending` without reading it, then runs a copy of `after`'s body if `condition` holds.
void emit(IrBuilder& at, AfterOp after, Value pending, Value condition = {},
          IRMapping values = {}) {
  if (pending) at.emit<AfterOp>(pending, true).getRegion().emplaceBlock();
  at.when(condition, [&] {
    for (Operation& op : *after.getBody()) at.clone(op, values);
  });
}

/// Runs the body of each iteration in the next that reaches it, and the last one's after the loop.
/// The loop carries what the body needs, and whether there is a body to run.
void delay(AfterOp after, scf::ForOp loop, size_t position) {
  IrBuilder at(OpBuilder(loop), after.getLoc());
  llvm::SetVector<Value> used;
  getUsedValuesDefinedAbove(after.getRegion(), used);
  SmallVector<Value> current{at.flag(true)}, initial{at.flag(false)};
  for (Value value : used) {
    if (loop.isDefinedOutsideOfLoop(value)) continue;
    if (!value.getType().isIntOrFloat())
      fail(after, "after: the body may use only scalars from its loop");
    current.push_back(value);
    initial.push_back(at.zero(value.getType()));
  }
  Carried previous;
  const auto emit_previous = [&](Value pending) {
    const SmallVector<Value> earlier = previous.read(at, ValueRange(current).getTypes());
    IRMapping values;
    values.map(llvm::drop_begin(current), llvm::drop_begin(earlier));
    emit(at, after, pending, earlier.front(), values);
  };
  at.setInsertionPoint(after);
  emit_previous(loop.getRegionIterArgs()[position]);
  previous.write(at, current);
  // What cannot block, such as passing a turn on, need not wait for the last product.
  Operation* next = loop->getNextNode();
  while (next && next->getNextNode() && next->getNumRegions() == 0 &&
         (isa<ArriveOp>(next) ||
          (isMemoryEffectFree(next) && llvm::none_of(next->getOperands(), is_tile))))
    next = next->getNextNode();
  at.setInsertionPointAfter(next ? next->getPrevNode() : loop);
  emit_previous(loop.getResult(position));
  previous.resolve(*loop->getBlock(), initial);
}

void place(AfterOp after) {
  Value pending = after.getPending();
  auto product = pending.getDefiningOp<MmaOp>();
  // Only the last product of a chain is waited for, and the others have ended by then.
  if (product && after.getPatient() && product->getBlock() == after->getBlock()) {
    pending = product = chain_of(product).back();
    if (after->isBeforeInBlock(product)) after->moveAfter(product);
  }
  IrBuilder at(after);
  if (product && !product.getAsync()) return emit(at, after, Value());

  for (Operation* next = after->getNextNode(); next; next = next->getNextNode()) {
    if (auto wait = dyn_cast<WaitOp>(next); wait && wait.getPending() == pending) {
      at.setInsertionPointAfter(wait);
      return emit(at, after, Value());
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
  emit(at, after, pending);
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
