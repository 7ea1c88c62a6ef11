#include "compiler/schedule/carried.h"

namespace kiln::ir {

SmallVector<Value> Carried::read(IrBuilder& at, TypeRange types) {
  auto placeholder = at.emit<UnrealizedConversionCastOp>(types, ValueRange());
  placeholders_.insert(placeholder);
  return placeholder.getResults();
}

void Carried::write(IrBuilder& at, ValueRange values) {
  placeholders_.insert(at.emit<UnrealizedConversionCastOp>(TypeRange(), values));
}

void Carried::resolve(Block& block, ValueRange initial) {
  for (Operation* placeholder : placeholders_)
    for (Operation* op = placeholder->getParentOp(); op; op = op->getParentOp())
      holders_[op] |= placeholder->getNumResults() == 0;
  carry(block, initial);
  for (Operation* placeholder : placeholders_) placeholder->erase();
}

SmallVector<Value> Carried::carry(Block& block, SmallVector<Value> values) {
  for (Operation* op : SmallVector<Operation*>(llvm::make_pointer_range(block))) {
    if (placeholders_.contains(op) && op->getNumResults() > 0)
      op->replaceAllUsesWith(values);
    else if (placeholders_.contains(op))
      values = op->getOperands();
    else if (holders_.lookup(op) && isa<RegionBranchOpInterface>(op))
      values = carry_through(op, values);
    else if (holders_.contains(op))
      for (Region& region : op->getRegions())
        for (Block& inner : region) carry(inner, values);
  }
  return values;
}

/// A loop takes the values as more operands and arguments. Both kinds give them as more results.
SmallVector<Value> Carried::carry_through(Operation* op, ValueRange initial) {
  const bool is_loop = isa<LoopLikeOpInterface>(op);
  OperationState state(op->getLoc(), op->getName(), op->getOperands(), op->getResultTypes(),
                       op->getAttrs());
  if (is_loop) state.addOperands(initial);
  state.addTypes(initial.getTypes());
  for (Region& region : op->getRegions()) {
    if (region.empty())
      IrBuilder(OpBuilder::atBlockEnd(&region.emplaceBlock()), op->getLoc()).emit<scf::YieldOp>();
    Block& block = region.front();
    SmallVector<Value> own = initial;
    if (is_loop)
      for (Value& value : own) value = block.addArgument(value.getType(), op->getLoc());
    own = carry(block, own);
    block.getTerminator()->insertOperands(block.getTerminator()->getNumOperands(), own);
  }
  for (Region& region : op->getRegions()) state.addRegion()->takeBody(region);
  const ValueRange results = OpBuilder(op).create(state)->getResults();
  op->replaceAllUsesWith(results.drop_back(initial.size()));
  op->erase();
  return results.take_back(initial.size());
}

}  // namespace kiln::ir
