#include "kiln/compiler/passes/overlap_launches.h"

#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/passes.h"
#include "mlir/IR/Dominance.h"

namespace kiln::ir {

namespace {

void control_grids(OpBuilder builder, Location where, StringRef action) {
  PtxOp::create(builder, where, TypeRange(), ("griddepcontrol." + action + ";").str(),
                ValueRange());
}

SmallVector<PtxOp> controls_of(LaunchOp launch, StringRef action) {
  return llvm::filter_to_vector(collect<PtxOp>(launch), [&](PtxOp op) {
    return op.getText().trim("{ \n}") == ("griddepcontrol." + action + ";").str();
  });
}

bool touches_global_memory(Operation* op) {
  return llvm::any_of(collect<Operation*>(op), [](Operation* inner) {
    return llvm::any_of(touches_of(inner),
                        [](const Touch& touch) { return touch.root.getDefiningOp<GlobalOp>(); });
  });
}

/// Goes into loops of tiles, so that the first tile is found during the wait. Later waits are free.
void wait_before_global_memory(Block& block, Location where) {
  for (Operation& op : block) {
    if (!touches_global_memory(&op)) continue;
    if (collect<scf::ForOp>(&op).size() <= (isa<scf::ForOp>(op) ? 1 : 0))
      return control_grids(OpBuilder(&op), where, "wait");
    for (Region& region : op.getRegions())
      if (!region.empty()) wait_before_global_memory(region.front(), where);
  }
}

}  // namespace

void overlap_launches(LaunchOp launch, RoleOp consumer, RoleOp producer) {
  if (launch.getDependent() || launch.getCooperative() || launch.getBesidePrevious()) return;
  const Location where = launch.getLoc();
  launch.setDependent(true);
  control_grids(OpBuilder(consumer), where, "launch_dependents");
  for (RoleOp role : {consumer, producer}) wait_before_global_memory(*role.getBody(), where);
  // Even with no work it must not end first, since the next launch waits only for this one.
  control_grids(OpBuilder::atBlockEnd(producer.getBody()), where, "wait");
  explain(launch, "the launch starts before the previous one ends, and waits to touch memory");
}

// A launch that is released may at once use whatever its predecessor does not touch, such as the
// results of the launch before that one. So those must be complete by then.
void order_launches(LaunchOp launch) {
  if (!launch.getDependent()) return;
  if (llvm::none_of(controls_of(launch, "wait"),
                    [](PtxOp wait) { return isa<LaunchOp, RoleOp>(wait->getParentOp()); }))
    control_grids(OpBuilder::atBlockEnd(launch.getBody()), launch.getLoc(), "wait");

  const SmallVector<PtxOp> waits = controls_of(launch, "wait");
  const DominanceInfo dominance(launch);
  const SmallVector<PtxOp> early =
      llvm::filter_to_vector(controls_of(launch, "launch_dependents"), [&](PtxOp release) {
        return llvm::none_of(waits, [&](PtxOp wait) {
          return dominance.properlyDominates(wait.getOperation(), release);
        });
      });
  if (early.empty()) return;
  for (PtxOp wait : waits) {
    OpBuilder builder(wait);
    builder.setInsertionPointAfter(wait);
    control_grids(builder, early.front()->getLoc(), "launch_dependents");
  }
  for (PtxOp release : early) release.erase();
}

}  // namespace kiln::ir
