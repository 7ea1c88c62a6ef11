// Writes what the data-flow analysis proves of each window's place into the IR, where later passes
// find it without a search through loops:
//
//   scf.for ... iter_args(%at = %c0) {             scf.for ... iter_args(%at = %c0) {
//     kiln.window %x[%at]                     =>     %known = kiln.assume %at {multiple = 64}
//     scf.yield %at_plus_64_or_128                   kiln.window %x[%known]

#include "compiler/analysis/integers.h"
#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Stops the kernel unless all that is known of `value` holds.
void check_facts(IrBuilder& at, Value value) {
  using enum arith::CmpIPredicate;
  const IntegerFacts facts = facts_of(value);
  Value holds = at.equal(at.bit_and(value, facts.multiple - 1), 0);
  for (auto [side, bound] : {std::pair(sge, facts.low), {sle, facts.high}})
    holds = at.both(holds, at.compare(side, value, at.constant(value.getType(), bound)));
  at.emit<CheckOp>(holds,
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
    IrBuilder at(place->getOwner());
    at.setInsertionPointAfterValue(value);
    const IntegerFacts near = facts_of(value);
    if (is_new && (solved.multiple > near.multiple || (solved.low >= 0 && near.low < 0)))
      entry->second = at.emit<AssumeOp>(value, solved.multiple, solved.low >= 0);
    if (is_new && program->hasAttr(check_facts_attribute)) check_facts(at, entry->second);
    place->set(entry->second);
  }
}

}  // namespace kiln::ir
