#include "compiler/schedule/overlap_products.h"

#include "compiler/analysis/flow.h"
#include "compiler/ir/builder.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

constexpr llvm::StringLiteral paired_attribute = "kiln.paired";

/// Whether a product can have the next iteration's operands in registers beside this one's.
bool has_room_for_two(MmaOp product) {
  const int64_t needed =
      words_in(product) + 2 * (words_in(product.getA()) + words_in(product.getPositions()));
  Team team(product);
  auto launch = product->getParentOfType<LaunchOp>();
  const int registers =
      team.role && team.role.getRegisters() > 0
          ? static_cast<int>(team.role.getRegisters())
          : registers_at_start(Team(launch).warps, static_cast<int>(launch.getOccupancy()));
  return target_of(product).wgmma && shape_of(product)[1] > 16 &&
         needed / team.threads() <= registers - scalar_registers;
}

/// Makes one iteration of `loop` at the builder's place, and gives what it yields.
Registers make_iteration(OpBuilder& builder, scf::ForOp loop, Value index, ValueRange carried) {
  IRMapping values;
  values.map(loop.getInductionVar(), index);
  values.map(loop.getRegionIterArgs(), carried);
  for (Operation& op : loop.getBody()->without_terminator()) builder.clone(op, values);
  return llvm::map_to_vector<8>(loop.getYieldedValues(),
                                [&](Value value) { return values.lookupOrDefault(value); });
}

// MLIR's unroller leaves the odd iteration in a loop, which ptxas would take for a hazard.
void unroll_by_two(scf::ForOp loop) {
  IrBuilder at(loop);
  const Value step = loop.getStep(), end = loop.getUpperBound(), two_steps = at.add(step, step);
  SmallVector<Value> initial = loop.getInitArgs();
  initial.push_back(loop.getLowerBound());
  auto pairs = at.emit<scf::ForOp>(
      loop.getLowerBound(), at.sub(end, step), two_steps, initial,
      [&](OpBuilder& inside, Location where, Value index, ValueRange carried) {
        Registers next = make_iteration(inside, loop, index, carried.drop_back());
        next =
            make_iteration(inside, loop, arith::AddIOp::create(inside, where, index, step), next);
        next.push_back(arith::AddIOp::create(inside, where, index, two_steps));
        scf::YieldOp::create(inside, where, next);
      });
  const Value index = pairs.getResults().back();
  const ValueRange carried = pairs.getResults().drop_back();
  loop.replaceAllUsesWith(at.when(at.compare(arith::CmpIPredicate::slt, index, end), carried,
                                  [&] { return make_iteration(at, loop, index, carried); }));
  loop.erase();
}

}  // namespace

bool overlap_iterations(MmaOp product) {
  if (product.getAsync()) return true;
  // Under a condition, the other branch must pass the accumulator on as it is.
  const Value accumulator = product.getAccumulator();
  Value result = product;
  size_t branches = 0;
  for (; result.hasOneUse() && isa<scf::IfOp>(result.getParentBlock()->getParentOp()); ++branches) {
    if (!isa<scf::YieldOp>(*result.user_begin()) ||
        result.user_begin()->getBlock() != result.getParentBlock())
      return false;
    result = successors_of(*result.use_begin()).front();
    if (llvm::none_of(predecessors_of(result),
                      [&](OpOperand* use) { return use->get() == accumulator; }))
      return false;
  }
  auto loop = dyn_cast<scf::ForOp>(result.getParentBlock()->getParentOp());
  const bool reads_registers = is_tile(product.getA()) || product.getPositions();
  if (!loop || is_tile(product.getB()) || !result.hasOneUse() ||
      (reads_registers &&
       (branches > 0 || !has_room_for_two(product) || collect<MmaOp>(loop).size() > 1)))
    return false;
  // An outer loop has one stage, which must be free before the next iteration can start.
  if (collect<LoopLikeOpInterface>(loop).size() > 1) return false;
  OpOperand& use = *result.use_begin();
  if (use.getOwner() != loop.getBody()->getTerminator() ||
      accumulator.getNumUses() != 1 + branches ||
      accumulator != loop.getRegionIterArgs()[use.getOperandNumber()])
    return false;
  product.setAsync(true);
  if (reads_registers) loop->setAttr(paired_attribute, UnitAttr::get(loop.getContext()));

  result = loop.getResult(use.getOperandNumber());
  auto wait = IrBuilder(IrBuilder::after(loop), product.getLoc()).emit<WaitOp>(result);
  result.replaceAllUsesExcept(wait, wait);
  return true;
}

Value passed_out_to(Block* block, Value pending) {
  while (pending.getParentBlock() != block) {
    Operation* yield = &pending.getParentBlock()->back();
    const auto use =
        llvm::find_if(yield->getOpOperands(), [&](OpOperand& x) { return x.get() == pending; });
    if (!isa<scf::IfOp>(yield->getParentOp()) || use == yield->getOpOperands().end()) return {};
    pending = successors_of(*use).front();
  }
  return pending;
}

void pair_iterations(LaunchOp launch) {
  for (scf::ForOp loop : collect<scf::ForOp>(launch))
    if (loop->removeAttr(paired_attribute)) unroll_by_two(loop);
}

}  // namespace kiln::ir
