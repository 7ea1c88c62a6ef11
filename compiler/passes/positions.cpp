#include "kiln/compiler/passes/positions.h"

namespace kiln::ir {

namespace {

Value integer(OpBuilder& builder, Location where, int64_t value) {
  return arith::ConstantIntOp::create(builder, where, value, 32);
}

/// Makes a loop or a branch carry a position, which `through` takes across each of its blocks.
Position carry_through(Operation* op, const Position& initial,
                       function_ref<Position(Block&, Position)> through) {
  IRRewriter rewriter(op);
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    const auto yields = [&](OpBuilder&, Location, ArrayRef<BlockArgument> carried) {
      const Position next = through(*loop.getBody(), {carried[0], carried[1]});
      return SmallVector<Value>{next.slot, next.parity};
    };
    const ValueRange results =
        (*loop.replaceWithAdditionalYields(rewriter, {initial.slot, initial.parity}, false, yields))
            ->getResults()
            .take_back(2);
    return {results[0], results[1]};
  }
  for (Region& region : op->getRegions()) {
    const Position next = through(region.front(), initial);
    Operation* yield = region.front().getTerminator();
    yield->insertOperands(yield->getNumOperands(), {next.slot, next.parity});
  }
  auto branch = cast<scf::IfOp>(op);
  auto wider = scf::IfOp::create(rewriter, op->getLoc(), branch.thenYield().getOperandTypes(),
                                 branch.getCondition(), false, false);
  for (auto [from, to] : llvm::zip(op->getRegions(), wider->getRegions())) to.takeBody(from);
  rewriter.replaceOp(op, wider.getResults().drop_back(2));
  return {wider.getResults().take_back(2)[0], wider.getResults().back()};
}

}  // namespace

Position advanced(OpBuilder& builder, Location where, const Position& position, int slots) {
  const Value next =
      arith::AddIOp::create(builder, where, position.slot, integer(builder, where, 1));
  const Value wraps = arith::CmpIOp::create(builder, where, arith::CmpIPredicate::eq, next,
                                            integer(builder, where, slots));
  const Value flip = arith::ExtUIOp::create(builder, where, next.getType(), wraps);
  return {arith::SelectOp::create(builder, where, wraps, integer(builder, where, 0), next),
          arith::XOrIOp::create(builder, where, position.parity, flip)};
}

Position RingWalk::step(OpBuilder& builder, Location where) {
  const Type type = builder.getI32Type();
  steps_.push_back(UnrealizedConversionCastOp::create(builder, where, {type, type}, ValueRange()));
  return {steps_.back()->getResult(0), steps_.back()->getResult(1)};
}

Position RingWalk::resolve(Block& body, int slots) {
  OpBuilder builder = OpBuilder::atBlockBegin(&body);
  const Value zero = integer(builder, steps_.front()->getLoc(), 0);
  const Position last = carry(body, {zero, zero}, slots);
  for (Operation* step : std::exchange(steps_, {})) step->erase();
  return last;
}

Position RingWalk::carry(Block& block, Position position, int slots) {
  for (Operation* op : SmallVector<Operation*>(llvm::make_pointer_range(block))) {
    if (llvm::is_contained(steps_, op)) {
      OpBuilder builder(op);
      op->replaceAllUsesWith(ValueRange{position.slot, position.parity});
      position = advanced(builder, op->getLoc(), position, slots);
    } else if (llvm::any_of(steps_, [&](Operation* step) { return op->isAncestor(step); })) {
      position = carry_through(
          op, position, [&](Block& inner, Position own) { return carry(inner, own, slots); });
    }
  }
  return position;
}

}  // namespace kiln::ir
