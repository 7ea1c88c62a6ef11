// Marks the scalar accesses that each thread makes for itself, and refuses tile operations that not
// all threads would do alike.
//
//   %t = kiln.id thread
//   kiln.store %v, <x[%t]>     =>     kiln.store %v, <x[%t]> {per_thread}

#include "compiler/analysis/uniformity.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

void mark_threads(LaunchOp launch) {
  const Uniformity uniformity(launch);
  launch.getBody()->walk([&](Operation* op) {
    const bool some_threads = uniformity.of_reaching(op) == Varies::by_thread;
    if (!some_threads && uniformity.of(op->getOperands()) != Varies::by_thread) return;
    if (isa<LoadOp, StoreOp, AtomicOp, CopyOp, PrintOp>(op) ||
        (some_threads && isa<ArriveOp, CommitOp, ReleaseOp, WaitOp>(op)))
      op->setAttr("per_thread", UnitAttr::get(op->getContext()));
    if (is_control(op) || isa<AssembleOp>(op)) return;
    if (llvm::none_of(op->getOperands(), is_tile) && llvm::none_of(op->getResults(), is_tile))
      return;
    fail(op, "{}",
         some_threads
             ? "a tile operation needs all of its role's threads, but only some get here\n"
               "  move it out of the `when` or `range` that depends on the thread, or use a role"
             : "a tile operation uses a value that differs from thread to thread\n"
               "  to build a tile from each thread's values, use from_fragment");
  });
}

}  // namespace kiln::ir
