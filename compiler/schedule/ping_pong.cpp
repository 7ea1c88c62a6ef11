#include "compiler/schedule/ping_pong.h"

#include "compiler/analysis/liveness.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"
#include "compiler/ir/tensor_memory.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/cta_pairs.h"
#include "compiler/schedule/producer.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

scf::ForOp independent_loop_around(ArrayRef<Feed> feeds) {
  for (Operation* op = feeds.front().loads.front(); !isa<LaunchOp>(op); op = op->getParentOp())
    if (op->hasAttr(independent_attribute) &&
        llvm::all_of(feeds, [&](const Feed& feed) { return op->isAncestor(feed.loads.front()); }))
      return dyn_cast<scf::ForOp>(op);
  return nullptr;
}

std::optional<std::string> obstacle_to(scf::ForOp loop, LaunchOp launch, Block::iterator start) {
  for (Operation& top : llvm::make_range(start, launch.getBody()->end())) {
    for (Operation* op : collect<Operation*>(&top)) {
      if (!loop->isAncestor(op) && op->getNumRegions() == 0 && !isMemoryEffectFree(op) &&
          !isa<LoadOp>(op))
        return "both would do what " + describe(op->getLoc()) + " does";
      if (auto ptx = dyn_cast<PtxOp>(op); ptx && ptx.getEffect() != PtxEffect::thread)
        return "the PTX at " + describe(op->getLoc()) + " reads the thread's or the block's index";
      if (loop->isAncestor(op) && loop->hasAttr(unordered_attribute)) continue;
      for (const Touch& touch : touches_of(op))
        if (auto tensor = touch.root.getDefiningOp<GlobalOp>();
            tensor && !touch.writes && !tensor.getConstant())
          return describe(op->getLoc()) + " reads a tensor that the launch writes";
    }
  }
  return std::nullopt;
}

bool fits_twice_in_tensor_memory(LaunchOp launch) {
  int64_t columns = 0;
  for (MmaOp op : collect<MmaOp>(launch)) {
    if (!only_sums_in_tensor_memory(op)) return false;
    columns += ceil_div(shape_of(op)[0], 128) * shape_of(op)[1];
  }
  return PingPong::copies * columns <= tensor_memory_columns;
}

}  // namespace

std::optional<PingPong> PingPong::find(LaunchOp launch, Block::iterator start, ArrayRef<Feed> feeds,
                                       Slice slice) {
  scf::ForOp loop = independent_loop_around(feeds);
  if (!loop || !(target_of(launch).wgmma || fits_twice_in_tensor_memory(launch)))
    return std::nullopt;
  std::optional<std::string> obstacle = obstacle_to(loop, launch, start);
  if (launch.getWarps() % 4 != 0) obstacle = "each would need whole warpgroups";
  if (launch.getOccupancy() > 1) obstacle = "another block shares the SM";
  if (!obstacle && (slice.add(loop.getBody()->getTerminator()) || !slice.draws().empty()))
    obstacle = "a Var carries a result from one iteration to the next";
  if (!obstacle) return PingPong(loop, std::move(slice));
  explain(loop, "consumers do not take turns: " + *obstacle);
  return std::nullopt;
}

// Two warpgroups have nearly all the registers that one would. More must hold all their tiles, and
// have none to spare for the operands of other products than warpgroups'.
bool PingPong::has_registers(LaunchOp launch, bool all_tma) {
  const int warps = static_cast<int>(launch.getWarps());
  const auto by_warpgroups = [&](MmaOp op) { return suits_warpgroups(op, warps); };
  if (warps > 4 && !llvm::all_of(collect<MmaOp>(launch), by_warpgroups)) return false;
  const int64_t needed =
      warps == 4 ? accumulator_size(launch) : most_live_words(launch) / 32 / warps;
  // Products must fit in the registers that a thread starts with, or ptxas serialises them.
  if (warps > 4 && needed + scalar_registers > registers_at_start(warps * copies + 4, 1))
    return false;
  return warps * copies <= most_consumer_warps &&
         needed + scalar_registers <=
             share_registers(target_of(launch), warps * copies, needed, all_tma).consumer;
}

void PingPong::split_iterations(RoleOp consumer, Slice::Visitor skip) {
  Block& body = *loop_.getBody();
  Operation* yield = body.getTerminator();
  IrBuilder at(loop_);
  auto skipped = std::make_unique<Block>();
  IRMapping values;
  at.setInsertionPointToStart(skipped.get());
  slice_.repeat(at, body, values, skip);
  at.clone(*yield, values);

  Operation* first = &body.front();
  at.setInsertionPoint(first);
  const Value turn = whose_turn_.read(at, at.getI32Type()).front();
  whose_turn_.write(at, at.make<arith::XOrIOp>(turn, at.i32(1)));
  const Value copy = copy_of_role(at, Team(loop_));
  const Value mine = at.compare(arith::CmpIPredicate::eq, turn, copy);
  auto branch = at.emit<scf::IfOp>(yield->getOperandTypes(), mine, false, false);
  iteration_ = &branch.getThenRegion().emplaceBlock();
  iteration_->getOperations().splice(iteration_->end(), body.getOperations(), first->getIterator(),
                                     body.end());
  branch.getElseRegion().push_back(skipped.release());
  at.setInsertionPointToEnd(&body);
  at.emit<scf::YieldOp>(branch.getResults());
  // The author wrote for one block of this size, so each copy counts its threads from 0.
  for (IdOp id : collect<IdOp>(consumer)) {
    if (id.getId() > Id::warp || id.getUniform()) continue;
    const int64_t count = consumer.getWarps() * (id.getId() == Id::thread ? 32 : 1);
    const Value own = IrBuilder::after(id).rem(id, count);
    id.getResult().replaceAllUsesExcept(own, own.getDefiningOp());
  }
  explain(loop_, "two consumers take the iterations in turn");
}

void PingPong::order_products(RoleOp consumer) {
  IrBuilder at(OpBuilder(consumer), loop_.getLoc());
  const Value turns = at.emit<PipelineOp>(copies, Sharing::ping_pong);
  // Without the order, a copy could also mistake an earlier phase of a stage for its own.
  at.setInsertionPointAfter(&*llvm::find_if(llvm::reverse(*iteration_), holds<AcquireOp, MmaOp>));
  at.emit<ReleaseOp>(turns, Value(), Signal::warps);
  at.setInsertionPoint(&*llvm::find_if(*iteration_, holds<AcquireOp>));
  at.emit<AcquireOp>(turns, Side::consumer);
  at.setInsertionPointToStart(consumer.getBody());
  whose_turn_.resolve(*consumer.getBody(), at.i32(0));
}

}  // namespace kiln::ir
