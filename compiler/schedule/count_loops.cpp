// Rewrites a loop of products, or a stream of loads, in the one form that later passes work ahead
// in: a `for` whose offsets follow from its counter. A loop with a `leave_if` first runs only its
// test, to count its iterations.
//
//   Var k = 0;                                   Value n = <the same loop, with no product>;
//   for (auto _ : loop()) {                      for (Value i : range(n))
//     leave_if(k >= depth);                 =>     acc = mma(a.window(..., {0, i * 64}), ...);
//     acc = mma(a.window(..., {0, k}), ...);
//     k += 64;
//   }

#include "compiler/analysis/access.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/carried.h"
#include "compiler/schedule/compact_loops.h"
#include "compiler/schedule/slice.h"

namespace kiln::ir {

namespace {

bool has_own_product(Operation* loop) {
  return llvm::any_of(collect<MmaOp>(loop), [&](MmaOp op) {
    return !op.getAsync() && op->getParentOfType<LoopLikeOpInterface>() == loop;
  });
}

bool is_stream(Operation* loop) {
  return loop->getParentOfType<LaunchOp>().getStages() != 1 &&
         collect<LoopLikeOpInterface>(loop).size() == 1 && !holds<MmaOp, CopyOp>(*loop) &&
         llvm::any_of(collect<LoadOp>(loop),
                      [](LoadOp op) { return is_tile(op) && loads_constant(op); });
}

/// If the iteration that leaves does nothing else, the branch that holds the other iterations'
/// work.
scf::IfOp branch_after_leaving(scf::WhileOp loop) {
  const auto branches = llvm::to_vector(loop.getAfterBody()->getOps<scf::IfOp>());
  const ValueRange yielded = loop.getYieldOp().getOperands();
  if (branches.size() != 1) return nullptr;
  scf::IfOp rest = branches.front();
  const auto is_idle = [&](Operation& op) {
    return &op == rest || isMemoryEffectFree(&op) || isa<LoadOp>(op);
  };
  if (rest.getCondition() != yielded.back() || !rest.elseBlock() ||
      !rest.elseBlock()->without_terminator().empty() ||
      !llvm::all_of(*loop.getAfterBody(), is_idle))
    return nullptr;
  for (auto [result, argument, next] :
       llvm::zip(loop.getResults(), loop.getAfterArguments(), yielded))
    if (!result.use_empty() &&
        (next.getDefiningOp() != rest ||
         rest.elseYield().getOperand(cast<OpResult>(next).getResultNumber()) != argument))
      return nullptr;
  return rest;
}

void count_iterations(scf::WhileOp loop) {
  // As the tracer makes it: the last value says whether to go on, and the others pass through.
  if (!llvm::equal(loop.getConditionOp().getArgs(), loop.getBeforeArguments().drop_back())) return;
  Slice test(loop);
  if (test.add(loop, {}) || !test.draws().empty()) return;
  // A test that waits for memory would take about as long as the stream itself.
  if (is_stream(loop) &&
      llvm::any_of(collect<LoadOp>(loop), [&](Operation* load) { return test.contains(load); }))
    return;

  IrBuilder at(loop);
  const Value zero = at.i32(0), one = at.i32(1);
  scf::YieldOp yield = loop.getYieldOp();
  scf::IfOp rest = branch_after_leaving(loop);
  Carried count;
  IRMapping values;
  test.repeat(at, loop, values, [&](IrBuilder& inside, Operation* op, IRMapping&) {
    if (op != yield) return;
    const Value more = rest ? inside.make<arith::ExtUIOp>(
                                  one.getType(), values.lookupOrDefault(rest.getCondition()))
                            : one;
    count.write(inside, inside.add(count.read(inside, one.getType()).front(), more));
  });
  auto counted = at.emit<scf::ForOp>(zero, count.read(at, one.getType()).front(), one,
                                     loop.getInits().drop_back(),
                                     [](OpBuilder&, Location, Value, ValueRange) {});
  IRRewriter builder(at);
  yield->eraseOperand(yield->getNumOperands() - 1);
  builder.mergeBlocks(loop.getAfterBody(), counted.getBody(), counted.getRegionIterArgs());
  if (rest) take_always(rest);
  builder.replaceOp(loop, counted);
  count.resolve(*counted->getBlock(), zero);
  explain(counted, "the loop's iterations are counted before it starts");
}

/// Replaces each variable that grows by the same amount in each iteration.
void derive_from_counter(scf::ForOp loop) {
  for (auto [first, current, next] :
       llvm::zip(loop.getInitArgs(), loop.getRegionIterArgs(), loop.getYieldedValues())) {
    Operation* update = next.getDefiningOp();
    if (!isa_and_nonnull<arith::AddIOp, arith::SubIOp>(update) || !constant_of(loop.getStep()))
      continue;
    const bool adds = isa<arith::AddIOp>(update),
               swapped = adds && update->getOperand(1) == current;
    Value step = update->getOperand(swapped ? 0 : 1);
    if (auto splat = step.getDefiningOp<SplatOp>()) step = splat->getOperand(0);
    if (update->getOperand(swapped ? 1 : 0) != current || is_tile(step) ||
        !loop.isDefinedOutsideOfLoop(step))
      continue;

    IrBuilder at(OpBuilder::atBlockBegin(loop.getBody()), update->getLoc());
    Value done = at.make<arith::DivUIOp>(at.sub(loop.getInductionVar(), loop.getLowerBound()),
                                         loop.getStep());
    if (bytes_of(done.getType()) < bytes_of(step.getType()))
      done = at.make<arith::ExtUIOp>(step.getType(), done);
    Value moved = at.make<arith::MulIOp>(at.resize(done, step.getType()), step);
    if (is_tile(current)) moved = at.emit<SplatOp>(current.getType(), moved);
    current.replaceAllUsesWith(adds ? at.make<arith::AddIOp>(first, moved)
                                    : at.make<arith::SubIOp>(first, moved));
  }
}

}  // namespace

void count_loops(LaunchOp launch) {
  // From the inside, since counting replaces a loop.
  const SmallVector<scf::WhileOp> loops = collect<scf::WhileOp>(launch);
  for (scf::WhileOp loop : llvm::reverse(loops))
    if (has_own_product(loop) || is_stream(loop)) count_iterations(loop);
  for (scf::ForOp loop : collect<scf::ForOp>(launch))
    if (has_own_product(loop) || is_stream(loop)) derive_from_counter(loop);
  compact_loops(launch);
}

}  // namespace kiln::ir
