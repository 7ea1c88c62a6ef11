#include "compiler/schedule/carried.h"

namespace kiln::ir {

SmallVector<Value> Carried::read(OpBuilder& builder, Location where, TypeRange types) {
  placeholders_.insert(UnrealizedConversionCastOp::create(builder, where, types, ValueRange()));
  return placeholders_.back()->getResults();
}

void Carried::write(OpBuilder& builder, Location where, ValueRange values) {
  OperationState state(where, UnrealizedConversionCastOp::getOperationName(), values, TypeRange());
  placeholders_.insert(builder.create(state));
}

SmallVector<Value> Carried::resolve(Block& block, ValueRange initial) {
  SmallVector<Value> last = carry(block, initial);
  for (Operation* placeholder : placeholders_.takeVector()) placeholder->erase();
  return last;
}

SmallVector<Value> Carried::carry(Block& block, SmallVector<Value> values) {
  for (Operation* op : SmallVector<Operation*>(llvm::make_pointer_range(block))) {
    if (placeholders_.contains(op) && op->getNumResults() > 0)
      op->replaceAllUsesWith(values);
    else if (placeholders_.contains(op))
      values = op->getOperands();
    else if (op->getNumRegions() > 0 &&
             llvm::any_of(placeholders_, [&](Operation* inner) { return op->isAncestor(inner); }))
      values = carry_through(op, values);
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
    if (region.empty()) {
      OpBuilder builder = OpBuilder::atBlockEnd(&region.emplaceBlock());
      scf::YieldOp::create(builder, op->getLoc());
    }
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

Position advanced(OpBuilder& builder, Location where, const Position& position, int slots) {
  const Value next =
      arith::AddIOp::create(builder, where, position.slot, integer(builder, where, 1));
  const Value wraps = arith::CmpIOp::create(builder, where, arith::CmpIPredicate::eq, next,
                                            integer(builder, where, slots));
  const Value flip = arith::ExtUIOp::create(builder, where, next.getType(), wraps);
  return {arith::SelectOp::create(builder, where, wraps, integer(builder, where, 0), next),
          arith::XOrIOp::create(builder, where, position.parity, flip)};
}

Position RingWalk::step(OpBuilder& builder, Location where, int slots) {
  const SmallVector<Value> now =
      position_.read(builder, where, {builder.getI32Type(), builder.getI32Type()});
  const Position next = advanced(builder, where, {now[0], now[1]}, slots);
  position_.write(builder, where, {next.slot, next.parity});
  return {now[0], now[1]};
}

Position RingWalk::resolve(Block& body) {
  OpBuilder builder = OpBuilder::atBlockBegin(&body);
  const Value zero = integer(builder, body.getParentOp()->getLoc(), 0);
  const SmallVector<Value> last = position_.resolve(body, {zero, zero});
  return {last[0], last[1]};
}

}  // namespace kiln::ir
