// Writes what the data-flow analysis proves of each window's place into the IR, where later passes
// find it without a search through loops:
//
//   scf.for ... iter_args(%at = %c0) {             scf.for ... iter_args(%at = %c0) {
//     kiln.window %x[%at]                     =>     %known = kiln.assume %at {multiple = 64}
//     scf.yield %at_plus_64_or_128                   kiln.window %x[%known]

#include "compiler/analysis/integers.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Stops the kernel unless all that is known of `value` holds.
void check_facts(OpBuilder& builder, Location where, Value value) {
  const IntegerFacts facts = facts_of(value);
  const auto number = [&](int64_t n) -> Value {
    return arith::ConstantOp::create(builder, where, builder.getIntegerAttr(value.getType(), n));
  };
  const auto compare = [&](arith::CmpIPredicate predicate, Value a, int64_t b) -> Value {
    return arith::CmpIOp::create(builder, where, predicate, a, number(b));
  };
  using enum arith::CmpIPredicate;
  Value holds =
      compare(eq, arith::AndIOp::create(builder, where, value, number(facts.multiple - 1)), 0);
  for (const Value more : {compare(sge, value, facts.low), compare(sle, value, facts.high)})
    holds = arith::AndIOp::create(builder, where, holds, more);
  CheckOp::create(builder, where, holds,
                  fmt::format("the compiler took this for a multiple of {}, from {} to {}",
                              facts.multiple, facts.low, facts.high),
                  ValueRange());
}

}  // namespace

void state_facts(LaunchOp launch) {
  SmallVector<OpOperand*> places;
  launch.walk([&](Operation* op) {
    if (!isa<WindowOp, GlobalOp>(op)) return;
    for (OpOperand& operand : op->getOpOperands())
      if (operand.get().getType().isInteger() &&
          launch.getRegion().isAncestor(operand.get().getParentRegion()))
        places.push_back(&operand);
  });
  if (places.empty()) return;
  auto program = launch->getParentOfType<ProgramOp>();
  const SmallVector<Value> values =
      llvm::map_to_vector(places, [](OpOperand* place) { return place->get(); });
  // One `assume` for each value, so that an edge that equals an extent still does.
  DenseMap<Value, Value> stated;
  for (auto [place, value, solved] : llvm::zip(places, values, solve_integers(program, values))) {
    auto [entry, is_new] = stated.try_emplace(value, value);
    OpBuilder builder(launch.getContext());
    builder.setInsertionPointAfterValue(value);
    const IntegerFacts near = facts_of(value);
    if (is_new && (solved.multiple > near.multiple || (solved.low >= 0 && near.low < 0)))
      entry->second = AssumeOp::create(builder, value.getLoc(), value.getType(), value,
                                       solved.multiple, solved.low >= 0);
    if (is_new && program->hasAttr(check_facts_attribute))
      check_facts(builder, place->getOwner()->getLoc(), entry->second);
    place->set(entry->second);
  }
}

}  // namespace kiln::ir
