#include "compiler/schedule/producer.h"

#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

int64_t accumulator_size(LaunchOp launch) {
  int64_t most = 0;
  for (MmaOp op : collect<MmaOp>(launch)) most = std::max(most, words_in(op));
  return most / (int64_t{32} * launch.getWarps());
}

Block::iterator start_of_consumer(LaunchOp launch) {
  return llvm::find_if(*launch.getBody(), [](Operation& op) {
    return !isa<PtxOp, GridControlOp>(op) || op.getNumOperands() + op.getNumResults() > 0;
  });
}

RoleOp new_role(IrBuilder& at, StringRef name, int first_warp, int warps, int copies,
                int registers) {
  auto role = at.emit<RoleOp>(name, first_warp, warps, copies, registers);
  role.getRegion().emplaceBlock();
  return role;
}

bool involves_whole_block(Operation* op) {
  auto ptx = dyn_cast<PtxOp>(op);
  auto sync = dyn_cast<SyncOp>(op);
  return (ptx && ptx.getEffect() >= PtxEffect::block) || (sync && sync.getCluster()) ||
         isa<GridControlOp>(op) || reaches_other_blocks(op);
}

std::string obstacle_to_producer(Operation* scope, LaunchOp launch) {
  auto role = dyn_cast<RoleOp>(scope);
  const int taken =
      role ? warp_after(roles_beside(role).back()) : static_cast<int>(launch.getWarps());
  if (taken > most_consumer_warps) return "there is no room for a producer's warps";
  if (role && role.getCopies() > 1) return "the role has several copies";
  const Block::iterator start = start_of_consumer(launch);
  for (Operation* op : collect<Operation*>(launch)) {
    if (op->getBlock() == launch.getBody() && op->isBeforeInBlock(&*start)) continue;
    if (op->hasAttr(exchange_attribute)) continue;
    const bool own = scope->isAncestor(op), of_block = !op->getParentOfType<RoleOp>();
    // Code outside the roles would run on the producer's threads too.
    const bool counts_threads = isa<ArriveOp, AcquireOp, PtxOp>(op) ||
                                (isa<IdOp>(op) && cast<IdOp>(op).getId() <= Id::warp);
    if (role
            ? (of_block && counts_threads) || ((own || isa<SyncOp>(op)) && involves_whole_block(op))
            : involves_whole_block(op) || isa<BarriersOp, PipelineOp, TmemAllocOp>(op))
      return "the author synchronises by hand at " + describe(op->getLoc());
    if (auto other = dyn_cast<RoleOp>(op); other && other.getRegisters() > 0)
      return "the author has shared out the registers";
  }
  return "";
}

bool can_have_producer(Operation* scope, LaunchOp launch, ArrayRef<Feed> feeds) {
  int64_t bytes = 0;
  for (const Feed& feed : feeds) bytes = std::max(bytes, 2 * feed.bytes());
  const Target& target = target_of(launch);
  return target.register_budgets && launch.getStages() != 1 &&
         bytes <= shared_room(target, static_cast<int>(launch.getOccupancy())) &&
         obstacle_to_producer(scope, launch).empty();
}

}  // namespace kiln::ir
