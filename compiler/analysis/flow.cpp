#include "compiler/analysis/flow.h"

namespace kiln::ir {

SmallVector<Value> successors_of(OpOperand& use) {
  Operation* op = use.getOwner();
  auto terminator = dyn_cast<RegionBranchTerminatorOpInterface>(op);
  auto branch = dyn_cast<RegionBranchOpInterface>(terminator ? op->getParentOp() : op);
  if (!branch) return {};
  RegionBranchSuccessorMapping mapping;
  branch.getSuccessorOperandInputMapping(
      mapping, terminator ? RegionBranchPoint(terminator) : RegionBranchPoint::parent());
  return mapping.lookup(&use);
}

SmallVector<OpOperand*> predecessors_of(Value value) {
  auto branch = dyn_cast<RegionBranchOpInterface>(owner_of(value));
  if (!branch) return {};
  RegionBranchInverseSuccessorMapping mapping;
  branch.getSuccessorInputOperandMapping(mapping);
  return mapping.lookup(value);
}

SmallVector<Value> conditions_of(Operation* op) {
  if (auto loop = dyn_cast<scf::ForOp>(op))
    return op->getOperands().take_front(loop.getNumControlOperands());
  if (auto loop = dyn_cast<scf::WhileOp>(op)) return {loop.getConditionOp().getCondition()};
  return isa<scf::IfOp>(op) ? op->getOperands() : SmallVector<Value>();
}

}  // namespace kiln::ir
