#include "kiln/compiler/passes/pair_trips.h"

namespace kiln::ir {

namespace {

/// Makes one trip of `loop` at the builder's place, and gives what it yields.
SmallVector<Value> make_trip(OpBuilder& builder, scf::ForOp loop, Value index, ValueRange carried) {
  IRMapping values;
  values.map(loop.getInductionVar(), index);
  values.map(loop.getRegionIterArgs(), carried);
  for (Operation& op : loop.getBody()->without_terminator()) builder.clone(op, values);
  return llvm::map_to_vector(loop.getYieldedValues(),
                             [&](Value value) { return values.lookupOrDefault(value); });
}

}  // namespace

// MLIR's unroller leaves the odd trip in a loop, which ptxas would take for a hazard.
void pair_trips(scf::ForOp loop) {
  ImplicitLocOpBuilder at(loop.getLoc(), loop);
  const Value step = loop.getStep(), end = loop.getUpperBound();
  const Value two_steps = arith::AddIOp::create(at, step, step);
  SmallVector<Value> initial = loop.getInitArgs();
  initial.push_back(loop.getLowerBound());
  auto pairs = scf::ForOp::create(
      at, loop.getLowerBound(), arith::SubIOp::create(at, end, step), two_steps, initial,
      [&](OpBuilder& inside, Location where, Value index, ValueRange carried) {
        SmallVector<Value> next = make_trip(inside, loop, index, carried.drop_back());
        next = make_trip(inside, loop, arith::AddIOp::create(inside, where, index, step), next);
        next.push_back(arith::AddIOp::create(inside, where, index, two_steps));
        scf::YieldOp::create(inside, where, next);
      });
  const Value index = pairs.getResults().back();
  const ValueRange carried = pairs.getResults().drop_back();
  auto odd = scf::IfOp::create(
      at, arith::CmpIOp::create(at, arith::CmpIPredicate::slt, index, end),
      [&](OpBuilder& inside, Location where) {
        scf::YieldOp::create(inside, where, make_trip(inside, loop, index, carried));
      },
      [&](OpBuilder& inside, Location where) { scf::YieldOp::create(inside, where, carried); });
  loop.replaceAllUsesWith(odd.getResults());
  loop.erase();
}

}  // namespace kiln::ir
