#include "compiler/schedule/overlap_products.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/builder.h"
#include "compiler/schedule/stages.h"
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

/// Whether a product may go on reading an operand after its iteration has ended. Only the
/// compiler's own stages are released late enough to be written again.
bool outlasts_iteration(Value operand, scf::ForOp loop) {
  AllocOp alloc = is_tile(operand) ? nullptr : Access(operand).alloc;
  return !alloc || alloc->hasAttr(stages_attribute) ||
         llvm::none_of(touches_on(alloc), [&](const Touch& touch) {
           return touch.writes &&
                  (loop->isAncestor(touch.op) || Team(touch.op).role != Team(loop).role);
         });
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

SmallVector<MmaOp, 2> chain_of(MmaOp product) {
  const auto next_of = [](MmaOp op) {
    auto next = op && op->hasOneUse() ? dyn_cast<MmaOp>(*op->user_begin()) : nullptr;
    return next && next.getAccumulator() == op && next->getBlock() == op->getBlock() ? next
                                                                                     : nullptr;
  };
  while (next_of(product.getAccumulator().getDefiningOp<MmaOp>()))
    product = product.getAccumulator().getDefiningOp<MmaOp>();
  SmallVector<MmaOp, 2> chain;
  for (; product; product = next_of(product)) chain.push_back(product);
  return chain;
}

bool overlap_iterations(MmaOp product) {
  if (product.getAsync()) return true;
  SmallVector<MmaOp, 2> chain = chain_of(product);
  // Under a condition, the other branch must pass the accumulator on as it is.
  const Value accumulator = chain.front().getAccumulator();
  Value result = chain.back();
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
  // With room in tensor memory a left operand is copied there, where the next cannot disturb it.
  const bool reads_registers =
      llvm::any_of(chain, [](MmaOp op) { return is_tile(op.getA()) || op.getPositions(); }) &&
      !fit_in_tensor_memory(product->getParentOfType<LaunchOp>());
  if (!loop || llvm::any_of(chain, [](MmaOp op) { return is_tile(op.getB()); }) ||
      !result.hasOneUse() || (chain.size() > 1 && branches > 0) ||
      (reads_registers &&
       (branches > 0 || !has_room_for_two(product) || collect<MmaOp>(loop).size() > 1)))
    return false;
  for (MmaOp op : chain)
    if (!outlasts_iteration(op.getA(), loop) || !outlasts_iteration(op.getB(), loop)) return false;
  // An outer loop has one stage, which must be free before the next iteration can start.
  if (collect<LoopLikeOpInterface>(loop).size() > 1) return false;
  OpOperand& use = *result.use_begin();
  if (use.getOwner() != loop.getBody()->getTerminator() ||
      accumulator.getNumUses() != 1 + branches ||
      accumulator != loop.getRegionIterArgs()[use.getOperandNumber()])
    return false;
  for (MmaOp op : chain) op.setAsync(true);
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
