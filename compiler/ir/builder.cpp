#include "compiler/ir/builder.h"

namespace kiln::ir {

namespace {

Type wider(Value a, Value b) {
  return (bytes_of(a.getType()) < bytes_of(b.getType()) ? b : a).getType();
}

}  // namespace

Value IrBuilder::constant(Type type, int64_t value) {
  const APInt bits(type.getIntOrFloatBitWidth(), value, true, /*implicitTrunc=*/true);
  return emit<arith::ConstantOp>(getIntegerAttr(type, bits));
}

Value IrBuilder::resize(Value integer, Type type) {
  const unsigned from = integer.getType().getIntOrFloatBitWidth(),
                 to = type.getIntOrFloatBitWidth();
  if (from == to) return integer;
  return from < to ? make<arith::ExtSIOp>(type, integer) : make<arith::TruncIOp>(type, integer);
}

Value IrBuilder::add(Value a, Value b) {
  const Type type = wider(a, b);
  return make<arith::AddIOp>(resize(a, type), resize(b, type));
}

Value IrBuilder::sub(Value a, Value b) {
  const Type type = wider(a, b);
  return make<arith::SubIOp>(resize(a, type), resize(b, type));
}

Value IrBuilder::compare(arith::CmpIPredicate predicate, Value a, Value b) {
  const Type type = wider(a, b);
  return make<arith::CmpIOp>(predicate, resize(a, type), resize(b, type));
}

Value IrBuilder::both(Value a, Value b) {
  if (!a || constant_of(a) == 1) return b;
  return !b || constant_of(b) == 1 ? a : make<arith::AndIOp>(a, b);
}

Value IrBuilder::negate(Value condition) {
  return condition ? make<arith::XOrIOp>(condition, flag(true)) : flag(false);
}

Value IrBuilder::select(Value condition, Value a, Value b) {
  return condition ? make<arith::SelectOp>(condition, a, b) : a;
}

void IrBuilder::when(Value condition, function_ref<void()> body) {
  if (!condition || constant_of(condition) == 1) return body();
  auto branch = emit<scf::IfOp>(condition);
  const InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  body();
}

Registers IrBuilder::when(Value condition, ValueRange otherwise, function_ref<Registers()> body) {
  if (!condition) return body();
  auto branch = emit<scf::IfOp>(otherwise.getTypes(), condition, true, true);
  const InsertionGuard guard(*this);
  setInsertionPointToStart(branch.elseBlock());
  emit<scf::YieldOp>(otherwise);
  setInsertionPointToStart(branch.thenBlock());
  emit<scf::YieldOp>(body());
  return branch.getResults();
}

void take_always(scf::IfOp branch) {
  scf::YieldOp results = branch.thenYield();
  IRRewriter builder(branch);
  builder.inlineBlockBefore(branch.thenBlock(), branch);
  builder.replaceOp(branch, results.getOperands());
  results.erase();
}

void skip_if_empty(scf::ForOp loop) {
  using enum arith::CmpIPredicate;
  IrBuilder at(loop);
  const SmallVector<OpOperand*> uses(llvm::make_pointer_range(loop->getUses()));
  const Value runs =
      at.compare(loop.getUnsignedCmp() ? ult : slt, loop.getLowerBound(), loop.getUpperBound());
  const Registers results = at.when(runs, loop.getInitArgs(), [&] {
    loop->moveBefore(at.getInsertionBlock(), at.getInsertionPoint());
    return Registers(loop.getResults());
  });
  for (OpOperand* use : uses) use->set(results[cast<OpResult>(use->get()).getResultNumber()]);
}

}  // namespace kiln::ir
