// A launch that starts early may not load before the previous one ends, but it may fill L2, which
// stays coherent. So memory is busy while one short launch winds down and the next starts up.
//
//   for k:                             for k:
//     if first: grid_control {waits}     if first:
//     copy tile(k)                  =>     for j in the first few: copy tile(j) {prefetch}
//                                          grid_control {waits}
//                                        copy tile(k)

#include "compiler/analysis/access.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// A block that starts late must first get through its own prefetches, so they are a small share.
constexpr int64_t one_in = 16, most_bytes = int64_t{96} * 1024;

/// Whether `value` follows by arithmetic alone from the `known` ones and those outside the loop.
bool is_known_ahead(Value value, scf::ForOp loop, DenseSet<Value>& known) {
  if (loop.isDefinedOutsideOfLoop(value) || !known.insert(value).second) return true;
  Operation* op = value.getDefiningOp();
  return op && op->getNumRegions() == 0 && isPure(op) &&
         llvm::all_of(op->getOperands(), [&](Value x) { return is_known_ahead(x, loop, known); });
}

Value repeat_ahead(IrBuilder& at, Value value, scf::ForOp loop, IRMapping& values) {
  Operation* op = value.getDefiningOp();
  if (op && loop->isAncestor(op) && !values.contains(value)) {
    for (Value operand : op->getOperands()) repeat_ahead(at, operand, loop, values);
    at.clone(*op, values);
  }
  return values.lookupOrDefault(value);
}

/// One for each window that TMA streams. Other operands are likely to be in L2.
SmallVector<CopyOp> loads_known_ahead(scf::ForOp loop) {
  SmallVector<CopyOp> loads;
  DenseSet<Value> sources;
  for (CopyOp op : collect<CopyOp>(loop)) {
    DenseSet<Value> known{loop.getInductionVar()};
    if (op.getEngine() != Engine::tma || op.getCaching() != Caching::streaming ||
        !op.getBarriers() || !op.getIndices().empty() || !sources.insert(op.getSource()).second ||
        !is_known_ahead(op.getSource(), loop, known))
      continue;
    // The destination only decides the shape of TMA's boxes, so any stage will do.
    known.insert_range(loop.getRegionIterArgs());
    if (is_known_ahead(op.getDestination(), loop, known)) loads.push_back(op);
  }
  return loads;
}

void prefetch_before(GridControlOp wait, scf::ForOp loop) {
  const SmallVector<CopyOp> loads = loads_known_ahead(loop);
  int64_t bytes = 0;
  for (CopyOp op : loads) {
    const Access source = Access::source_of(op);
    bytes += product(source.shape) * source.bytes;
  }
  if (bytes == 0 || loop->getParentOfType<scf::WhileOp>()) return;

  IrBuilder at(OpBuilder(wait), wait.getLoc());
  for (auto outer = loop; (outer = outer->getParentOfType<scf::ForOp>());) {
    const Value is_first = at.emit<arith::CmpIOp>(arith::CmpIPredicate::eq, outer.getInductionVar(),
                                                  outer.getLowerBound());
    at.setInsertionPointToStart(at.emit<scf::IfOp>(is_first).thenBlock());
  }
  const Value first = loop.getLowerBound(), step = loop.getStep();
  const Value most = at.mul(step, std::max<int64_t>(1, most_bytes / bytes));
  const Value share = at.div(at.add(at.sub(loop.getUpperBound(), first), one_in - 1), one_in);
  const Value span = at.emit<arith::MinSIOp>(most, share);
  auto early = at.emit<scf::ForOp>(first, at.add(first, span), step);
  at.setInsertionPointToStart(early.getBody());
  IRMapping values;
  values.map(loop.getInductionVar(), early.getInductionVar());
  for (CopyOp op : loads) {
    const Value source = repeat_ahead(at, op.getSource(), loop, values),
                destination = repeat_ahead(at, op.getDestination(), loop, values);
    auto copy = at.emit<CopyOp>(op.getType(), source, destination, Value(), Value(), Engine::tma,
                                Caching::standard, op.getMulticast());
    copy.setPrefetch(true);
    copy.setPerThread(op.getPerThread());
  }
  explain(wait, "its first loads are prefetched into L2 meanwhile");
}

}  // namespace

void prefetch_early(LaunchOp launch) {
  for (GridControlOp wait : collect<GridControlOp>(launch)) {
    auto branch = dyn_cast<scf::IfOp>(wait->getParentOp());
    auto loop = branch ? dyn_cast<scf::ForOp>(branch->getParentOp()) : scf::ForOp();
    auto test = loop ? branch.getCondition().getDefiningOp<arith::CmpIOp>() : arith::CmpIOp();
    if (wait.getWaits() && test && test.getPredicate() == arith::CmpIPredicate::eq &&
        test.getLhs() == loop.getInductionVar() && test.getRhs() == loop.getLowerBound())
      prefetch_before(wait, loop);
  }
}

}  // namespace kiln::ir
