#include "compiler/analysis/flow.h"

#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Transforms/RegionUtils.h"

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

llvm::SetVector<Value> all_inputs_of(Operation* op) {
  llvm::SetVector<Value> inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

bool add_sources(ValueRange values, Operation* loop, Value counter, Operations& sources) {
  BackwardSliceOptions options([&](Operation* op) { return loop->isProperAncestor(op); });
  options.inclusive = options.omitBlockArguments = true;
  const auto is_known = [&](Value value) {
    return isa<OpResult>(value) || value == counter || !loop->isAncestor(owner_of(value));
  };
  for (const Value value : values)
    if (!is_known(value) ||
        (isa<OpResult>(value) && failed(getBackwardSlice(value, &sources, options))))
      return false;
  return llvm::all_of(sources, [&](Operation* op) {
    return op->getNumRegions() == 0 && !isa<AtomicOp>(op) &&
           llvm::all_of(op->getOperands(), is_known);
  });
}

}  // namespace kiln::ir
