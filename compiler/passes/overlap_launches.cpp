#include "kiln/compiler/passes/overlap_launches.h"

#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/passes.h"

namespace kiln::ir {

namespace {

void control_grids(OpBuilder builder, Location where, StringRef action) {
  PtxOp::create(builder, where, TypeRange(), ("griddepcontrol." + action + ";").str(),
                ValueRange());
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

}  // namespace kiln::ir
