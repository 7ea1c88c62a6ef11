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

scf::ForOp loop_of(ArrayRef<Feed> feeds) {
  const auto blocks = innermost_blocks(feeds);
  return blocks.size() == 1 ? dyn_cast<scf::ForOp>(blocks.front()->getParentOp()) : nullptr;
}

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

std::string obstacle_to_parts(LaunchOp launch, ArrayRef<Feed> feeds) {
  scf::ForOp loop = loop_of(feeds);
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
  scf::ForOp loop = loop_of(feeds);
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

  Block rest;
  rest.getOperations().splice(rest.end(), launch.getBody()->getOperations(), ++loop->getIterator(),
                              launch.getBody()->end());
  const auto exchanging = [&](Operation* op) { op->setAttr(exchange_attribute, at.getUnitAttr()); };
  SmallVector<Value> sums, windows;
  SmallVector<OpOperand*> uses(llvm::make_pointer_range(loop->getUses()));
  for (auto [start, sum] : llvm::zip(loop.getInitArgsMutable(), loop.getResults())) {
    if (sum.use_empty()) continue;
    const auto tile = cast<RankedTensorType>(sum.getType());
    at.setInsertionPoint(loop);
    start.set(at.select(
        at.emit<SplatOp>(RankedTensorType::get(tile.getShape(), at.getI1Type()), is_first),
        start.get(), at.emit<SplatOp>(tile, at.zero(tile.getElementType()))));
    at.setInsertionPointToEnd(launch.getBody());
    sums.push_back(sum);
    windows.push_back(new_shared(at, "part of a sum", tile.getShape(), tile.getElementType()));
    at.when(at.negate(is_first), [&] { store_window(at, windows.back(), sum); });
  }
  at.setInsertionPointToEnd(launch.getBody());
  exchanging(at.emit<SyncOp>(true));
  auto others = at.emit<scf::ForOp>(at.i32(1), at.select(is_first, at.i32(parts), at.i32(1)),
                                    at.i32(1), sums);
  at.setInsertionPointToStart(others.getBody());
  SmallVector<Value> totals;
  for (auto [window, sum] : llvm::zip(windows, others.getRegionIterArgs())) {
    auto theirs = cast<WindowOp>(at.clone(*window.getDefiningOp()));
    theirs.getPeerMutable().assign(others.getInductionVar());
    LoadOp part = load_window(at, theirs);
    exchanging(part);
    totals.push_back(isa<FloatType>(getElementTypeOrSelf(sum)) ? at.make<arith::AddFOp>(sum, part)
                                                               : at.make<arith::AddIOp>(sum, part));
  }
  if (!totals.empty()) at.emit<scf::YieldOp>(totals);
  for (OpOperand* use : uses)
    use->set(others.getResult(llvm::find(sums, use->get()) - sums.begin()));

  // No block may exit while the first reads its part.
  at.setInsertionPointToEnd(launch.getBody());
  exchanging(at.emit<SyncOp>(true));
  at.when(is_first, [&] {
    at.getInsertionBlock()->getOperations().splice(at.getInsertionPoint(), rest.getOperations());
  });
  explain(loop, fmt::format("a cluster of {} shares the iterations, and adds its sums", parts));
}

}  // namespace kiln::ir
