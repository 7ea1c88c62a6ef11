// Lets a launch start before the one before it has ended, and keeps such launches in order:
//
//   kiln.grid_control             =>   kiln.grid_control {waits}
//   kiln.grid_control {waits}          kiln.grid_control

#include "compiler/schedule/overlap_launches.h"

#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "mlir/IR/Dominance.h"

namespace kiln::ir {

namespace {

bool touches_global_memory(Operation* op) {
  return llvm::any_of(collect<Operation*>(op), [](Operation* inner) {
    return llvm::any_of(touches_of(inner),
                        [](const Touch& touch) { return touch.root.getDefiningOp<GlobalOp>(); });
  });
}

/// Goes into loops of tiles, so that the first tile is found during the wait. Later waits are free.
/// The assembler would still move a wait ahead of that arithmetic, but not out of an inner loop.
void wait_before_global_memory(Block& block, Location where, bool enters_inner_loops) {
  for (Operation& op : block) {
    if (!touches_global_memory(&op)) continue;
    if (collect<LoopLikeOpInterface>(&op).size() > (isa<LoopLikeOpInterface>(op) ? 1 : 0)) {
      for (Region& region : op.getRegions())
        if (!region.empty()) wait_before_global_memory(region.front(), where, enters_inner_loops);
    } else if (auto loop = dyn_cast<scf::ForOp>(op); loop && enters_inner_loops) {
      IrBuilder at(OpBuilder::atBlockBegin(loop.getBody()), where);
      const Value is_first = at.emit<arith::CmpIOp>(arith::CmpIPredicate::eq,
                                                    loop.getInductionVar(), loop.getLowerBound());
      IrBuilder(at.emit<scf::IfOp>(is_first).getThenBodyBuilder(), where).emit<GridControlOp>(true);
    } else {
      return static_cast<void>(IrBuilder(OpBuilder(&op), where).emit<GridControlOp>(true));
    }
  }
}

}  // namespace

void overlap_launches(LaunchOp launch, RoleOp consumer, RoleOp producer) {
  if (launch.getDependent() || launch.getCooperative() || launch.getBesidePrevious()) return;
  const Location where = launch.getLoc();
  launch.setDependent(true);
  IrBuilder(consumer).emit<GridControlOp>(false);
  for (RoleOp role : {consumer, producer})
    wait_before_global_memory(*role.getBody(), where, role == producer);
  // Even with no work it must not end first, since the next launch waits only for this one.
  IrBuilder(OpBuilder::atBlockEnd(producer.getBody()), where).emit<GridControlOp>(true);
  explain(launch, "the launch starts before the previous one ends, and waits to touch memory");
}

// A launch that is released may at once use whatever its predecessor does not touch, such as the
// results of the launch before that one. So those must be complete by then.
void order_launches(LaunchOp launch) {
  if (!launch.getDependent()) return;
  SmallVector<GridControlOp> waits, early;
  for (GridControlOp op : collect<GridControlOp>(launch))
    (op.getWaits() ? waits : early).push_back(op);
  if (llvm::none_of(waits,
                    [](Operation* op) { return isa<LaunchOp, RoleOp>(op->getParentOp()); })) {
    OpBuilder at_end = OpBuilder::atBlockEnd(launch.getBody());
    waits.push_back(GridControlOp::create(at_end, launch.getLoc(), true));
  }
  const DominanceInfo dominance(launch);
  llvm::erase_if(early, [&](Operation* release) {
    return llvm::any_of(waits,
                        [&](Operation* op) { return dominance.properlyDominates(op, release); });
  });
  if (early.empty()) return;
  for (GridControlOp wait : waits) IrBuilder::after(wait).emit<GridControlOp>(false);
  for (GridControlOp release : early) release.erase();
}

}  // namespace kiln::ir
