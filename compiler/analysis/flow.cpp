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
  SmallVector<Value> conditions;
  if (!isa<RegionBranchOpInterface>(op)) return conditions;
  const auto add_unpassed = [&](Operation* point) {
    for (OpOperand& operand : point->getOpOperands())
      if (successors_of(operand).empty()) conditions.push_back(operand.get());
  };
  add_unpassed(op);
  for (Region& region : op->getRegions())
    if (!region.empty()) add_unpassed(region.front().getTerminator());
  return conditions;
}

}  // namespace kiln::ir
