// Split-K. The blocks of a cluster each run a part of a loop that only adds to its accumulators.
// The first then adds the others' sums in the order of their ranks, and does the rest.
//
//   %c = scf.for %k = 0 to %n      =>     %own = scf.for %k = <this rank's part of 0 to %n>
//   kiln.store %c                         kiln.store %own, %part; kiln.sync {cluster}
//                                         scf.if rank == 0 { kiln.store %own + <%part in 1> ... }

#include "compiler/schedule/split_sums.h"

#include "compiler/analysis/access.h"
#include "compiler/ir/marks.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/persist.h"

namespace kiln::ir {

namespace {

/// Whether the loop does nothing with a value that it carries but add to it.
bool only_adds(Value sum, OpOperand* yielded) {
  while (sum.hasOneUse() && &*sum.use_begin() != yielded) {
    Operation* user = *sum.user_begin();
    auto product = dyn_cast<MmaOp>(user);
    if (product ? product.getAccumulator() != sum : !isa<arith::AddFOp, arith::AddIOp>(user))
      return false;
    sum = user->getResult(0);
  }
  return sum.hasOneUse() && is_tile(sum);
}

}  // namespace

scf::ForOp loop_of_sums(ArrayRef<Feed> feeds) {
  const auto blocks = innermost_blocks(feeds);
  return blocks.size() == 1 ? dyn_cast<scf::ForOp>(blocks.front()->getParentOp()) : nullptr;
}

Registers used_results(scf::ForOp loop) {
  return Registers(
      llvm::make_filter_range(loop.getResults(), [](Value sum) { return !sum.use_empty(); }));
}

Value zeros_like(IrBuilder& at, Value tile) {
  return at.emit<SplatOp>(tile.getType(), at.zero(getElementTypeOrSelf(tile)));
}

void start_from_zero_unless(IrBuilder& at, scf::ForOp loop, Value is_first) {
  for (auto [start, sum] : llvm::zip(loop.getInitArgsMutable(), loop.getResults())) {
    if (sum.use_empty() || is_zero(start.get())) continue;
    const auto flags = RankedTensorType::get(shape_of(sum), at.getI1Type());
    const Value condition = at.emit<SplatOp>(flags, is_first);
    start.set(at.select(condition, start.get(), zeros_like(at, sum)));
  }
}

Registers add_parts(IrBuilder& at, Value begin, Value end, ValueRange sums,
                    function_ref<Value(size_t, Value)> load) {
  if (sums.empty()) return {};
  auto loop = at.emit<scf::ForOp>(begin, end, at.i32(1), sums);
  const OpBuilder::InsertionGuard guard(at);
  at.setInsertionPointToStart(loop.getBody());
  Registers totals;
  for (auto [index, sum] : llvm::enumerate(loop.getRegionIterArgs())) {
    const Value part = load(index, loop.getInductionVar());
    totals.push_back(isa<FloatType>(getElementTypeOrSelf(sum)) ? at.make<arith::AddFOp>(sum, part)
                                                               : at.make<arith::AddIOp>(sum, part));
  }
  at.emit<scf::YieldOp>(totals);
  return loop.getResults();
}

std::string obstacle_to_parts(LaunchOp launch, ArrayRef<Feed> feeds) {
  scf::ForOp loop = loop_of_sums(feeds);
  if (!loop || loop->getParentOp() != launch || loop.getUnsignedCmp())
    return "there is no single loop at the launch's top";
  if (const std::string why = Blocks(launch, feeds).obstacle_to_moving(); !why.empty()) return why;
  for (auto [sum, result] : llvm::zip(loop.getRegionIterArgs(), loop.getResults()))
    if (!(sum.use_empty() && result.use_empty()) &&
        !only_adds(sum, loop.getTiedLoopYieldedValue(sum)))
      return "the loop does more with a Var than add to it";
  for (Operation* top = loop; top; top = top->getPrevNode())
    for (Operation* op : collect<Operation*>(top))
      if (op->getNumRegions() == 0 && !isMemoryEffectFree(op) && !isa<LoadOp, MmaOp, CheckOp>(op))
        return "each part would do what " + describe(op->getLoc()) + " does";
  return "";
}

void split_sums(LaunchOp launch, ArrayRef<Feed> feeds, int parts) {
  scf::ForOp loop = loop_of_sums(feeds);
  IrBuilder host(launch);
  launch.getGridMutable()[0].set(host.mul(host.wide(launch.getGrid()[0]), parts));
  launch.setCluster(parts);
  for (IdOp id : collect<IdOp>(launch)) {
    if (id.getId() != Id::block_x) continue;
    const Value own = IrBuilder::after(id).div(id, parts);
    id.getResult().replaceAllUsesExcept(own, own.getDefiningOp());
  }

  IrBuilder at(loop);
  const Value rank = at.emit<IdOp>(Id::cluster_rank), is_first = at.equal(rank, 0);
  const Value begin = loop.getLowerBound(), step = loop.getStep();
  const Value length = at.sub(at.make<arith::MaxSIOp>(loop.getUpperBound(), begin), begin);
  const Value stride = at.mul(step, parts);
  const Value share = at.make<arith::MulIOp>(
      at.make<arith::DivUIOp>(at.add(length, at.add(stride, -1)), stride), step);
  loop.setLowerBound(at.add(begin, at.make<arith::MulIOp>(at.resize(rank, step.getType()), share)));
  loop.setUpperBound(
      at.make<arith::MinSIOp>(at.add(loop.getLowerBound(), share), loop.getUpperBound()));

  start_from_zero_unless(at, loop, is_first);

  Block rest;
  rest.getOperations().splice(rest.end(), launch.getBody()->getOperations(), ++loop->getIterator(),
                              launch.getBody()->end());
  const auto exchanging = [&](Operation* op) { op->setAttr(exchange_attribute, at.getUnitAttr()); };
  const Registers sums = used_results(loop);
  const SmallVector<OpOperand*> uses(llvm::make_pointer_range(loop->getUses()));
  at.setInsertionPointToEnd(launch.getBody());
  SmallVector<Value> windows;
  for (const Value sum : sums) {
    windows.push_back(new_shared(at, "part of a sum", shape_of(sum), getElementTypeOrSelf(sum)));
    at.when(at.negate(is_first), [&] { store_window(at, windows.back(), sum); });
  }
  exchanging(at.emit<SyncOp>(true));
  const Value end = at.select(is_first, at.i32(parts), at.i32(1));
  const Registers totals = add_parts(at, at.i32(1), end, sums, [&](size_t index, Value other) {
    auto theirs = cast<WindowOp>(at.clone(*windows[index].getDefiningOp()));
    theirs.getPeerMutable().assign(other);
    LoadOp part = load_window(at, theirs);
    exchanging(part);
    return part;
  });
  for (OpOperand* use : uses) use->set(totals[llvm::find(sums, use->get()) - sums.begin()]);

  // No block may exit while the first reads its part.
  exchanging(at.emit<SyncOp>(true));
  at.when(is_first, [&] {
    at.getInsertionBlock()->getOperations().splice(at.getInsertionPoint(), rest.getOperations());
  });
  explain(loop, fmt::format("a cluster of {} shares the iterations, and adds its sums", parts));
}

}  // namespace kiln::ir
