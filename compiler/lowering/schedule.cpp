#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"
#include "compiler/lowering/lowering.h"
#include "compiler/targets/budget.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

namespace kiln::ir {

namespace {

Value value_of(Lowering& at, Id id) {
  switch (id) {
    case Id::thread: return at.block_thread();
    case Id::warp: return at.block_warp();
    case Id::cluster_rank: return at.cluster_rank();
    default: return at.special_register(id);
  }
}

void wait_group(Lowering& at, Queue queue, uint32_t pending, bool per_thread) {
  if (queue == Queue::mma && at.target.wgmma) at.emit<NVVM::WgmmaWaitGroupSyncOp>(pending);
  if (queue == Queue::cp_async) at.emit<NVVM::CpAsyncWaitGroupOp>(pending);
  if (queue < Queue::bulk) return;
  const UnitAttr only_reads = queue == Queue::bulk_read ? at.getUnitAttr() : nullptr;
  at.in_leader(per_thread, [&] { at.emit<NVVM::CpAsyncBulkWaitGroupOp>(pending, only_reads); });
}

/// Whether the author put arithmetic on tiles between the last product and this wait.
bool hides_arithmetic(WaitGroupOp wait) {
  for (Operation* op = wait->getPrevNode(); op && !isa<MmaOp, WaitGroupOp>(op);
       op = op->getPrevNode())
    if (is_elementwise(op) && is_tile(op->getResult(0)) &&
        Distribution(op->getResult(0).getType()).register_count() >= 16)
      return true;
  return false;
}

/// ptxas hoists a wait to the top of its basic block, above the work that should overlap the
/// products. So the block ends here, in a loop that never runs, which ptxas cannot know.
void end_basic_block(Lowering& at) {
  at.ptx(
      "{\n.reg .pred never;\n.reg .b32 blocks;\nmov.u32 blocks, %nctaid.x;\n"
      "setp.eq.u32 never, blocks, 0;\nagain:\n@never nanosleep.u32 0;\n@never bra.uni again;\n}");
}

void arrive(Lowering& at, ArriveOp op) {
  const Value address = at.barrier_address(op.getBarriers(), op.getIndex());
  const int blocks = static_cast<int>(at.launch.getCluster());
  auto arrive_in = [&](Value rank, Value predicate) {
    if (!rank || blocks == 1) {
      at.ptx("mbarrier.arrive.shared.b64 _, [$0];", {}, address, {predicate});
    } else {
      at.ptx(fmt::format("mbarrier.arrive{}.shared::cluster.b64 _, [$0];",
                         op->hasAttr(publishes_attribute) ? ".release.cluster" : ""),
             {}, at.in_block(address, rank), {predicate});
    }
  };
  if (op.getPerThread() || op.getOnce() || at.single_threaded) {
    // The one thread that plays a role stands in for each of its warps.
    const int count = op.getPerThread() || op.getOnce() ? 1 : at.team.warps;
    return at.in_leader(op.getPerThread(), [&] {
      for (int i = 0; i < count; ++i)
        for (int rank = 0; rank < (op.getAllPeers() ? blocks : 1); ++rank)
          arrive_in(op.getAllPeers() ? at.i32(rank) : op.getPeer(), {});
    });
  }
  at.sync_warp();
  if (op.getAllPeers()) return arrive_in(at.rem(at.lane(), blocks), at.below(at.lane(), blocks));
  arrive_in(op.getPeer(), at.equal(at.lane(), 0));
}

void lower_role(Lowering& at, RoleOp role, Operation* before) {
  using enum NVVM::SetMaxRegisterAction;
  const auto entry = at.launch->getAttrOfType<IntegerAttr>(registers_attribute);
  const uint32_t registers = role.getRegisters();
  at.where = role.getLoc();
  at.setInsertionPoint(before);
  if (entry && registers && registers != entry.getInt())
    at.emit<NVVM::SetMaxRegisterOp>(registers, registers > entry.getInt() ? increase : decrease);
  if (role.getBody()->empty()) return;

  const Team outside = std::exchange(at.team, Team(&role.getBody()->front()));
  // Idle threads would spin on the barriers, and could fall a phase behind and hang.
  const bool single_threaded = is_single_threaded(role);
  Operation* end = before;
  if (single_threaded) at.in_leader(false, [&] { end = &*at.getInsertionPoint(); });
  at.single_threaded = single_threaded;
  at.lower_block(*role.getBody());
  at.where = role.getLoc();
  at.setInsertionPointToEnd(role.getBody());
  drain_bulk_copies(at, *role.getBody());
  at.bodies.emplace_back(role.getBody(), end);
  at.single_threaded = false;
  at.team = outside;
}

}  // namespace

void finish_earlier_accumulator(Lowering& at, MmaOp op) {
  Operation* earlier = op->getPrevNode();
  while (earlier && !isa<MmaOp, WaitOp>(earlier)) earlier = earlier->getPrevNode();
  auto wait = dyn_cast_or_null<WaitOp>(earlier);
  if (!wait || !op.getKeep() || wait.getType() != op.getType() ||
      Distribution(op.getType()).register_count() < 64)
    return;
  if (llvm::all_of(wait->getUsers(), [&](Operation* user) {
        return user->getBlock() == op->getBlock() && user->isBeforeInBlock(op);
      }))
    end_basic_block(at);
}

void lower_schedule(Lowering& at, Operation* op) {
  if (auto id = dyn_cast<IdOp>(op)) {
    at.set(id, {value_of(at, id.getId())});
  } else if (auto wait = dyn_cast<WaitGroupOp>(op)) {
    if (at.target.wgmma && wait.getQueue() == Queue::mma && hides_arithmetic(wait))
      end_basic_block(at);
    wait_group(at, wait.getQueue(), wait.getPending(), wait.getPerThread());
  } else if (auto arrival = dyn_cast<ArriveOp>(op)) {
    arrive(at, arrival);
  } else if (auto await = dyn_cast<AwaitOp>(op)) {
    at.ptx(
        fmt::format(
            "{{\n.reg .pred done;\nagain:\nmbarrier.{}_wait.parity{}.shared.b64 done, [$0], $1;\n"
            "@!done bra again;\n}}",
            at.target.tma ? "try" : "test",
            op->hasAttr(publishes_attribute) ? ".acquire.cluster" : ""),
        {}, {at.barrier_address(await.getBarriers(), await.getIndex()), await.getParity()});
  } else if (auto fence = dyn_cast<FenceOp>(op)) {
    const auto shared = at.getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta);
    if (at.target.tma)
      at.emit<NVVM::FenceProxyOp>(
          fence.getGlobal() ? NVVM::ProxyKind::async : NVVM::ProxyKind::async_shared,
          fence.getGlobal() ? nullptr : shared);
  } else if (auto control = dyn_cast<GridControlOp>(op)) {
    using Action = NVVM::GridDepActionKind;
    at.emit<NVVM::GriddepcontrolOp>(control.getWaits() ? Action::wait : Action::launch_dependents);
  } else if (isa<ClusterStartedOp>(op)) {
    at.emit<NVVM::ClusterWaitOp>(UnitAttr());
  } else if (cast<SyncOp>(op).getCluster() && at.launch.getCluster() > 1) {
    at.emit<NVVM::ClusterArriveOp>(UnitAttr());
    at.emit<NVVM::ClusterWaitOp>(UnitAttr());
  } else {
    at.sync_team();
  }
}

Operation* lower_roles(Lowering& at, RoleOp first) {
  const SmallVector<RoleOp> roles = roles_beside(first);
  // One chain of branches, as ptxas needs to give each its own registers.
  for (RoleOp role : roles) {
    at.where = role.getLoc();
    const int end = warp_after(role);
    Operation* rest = nullptr;
    if (role == first || end < static_cast<int>(at.launch.getWarps())) {
      auto branch = scf::IfOp::create(at, at.where, at.below(at.block_warp(), end), true);
      rest = branch.elseBlock()->getTerminator();
      at.setInsertionPoint(branch.thenBlock()->getTerminator());
    }
    lower_role(at, role, &*at.getInsertionPoint());
    at.finished.push_back(role);
    if (rest) at.setInsertionPoint(rest);
  }
  return roles.back();
}

void drain_bulk_copies(Lowering& at, Block& body) {
  bool any = false, per_thread = false;
  body.walk([&](CopyOp copy) {
    if (copy.getEngine() != Engine::tma || copy.getBarriers() || Team(copy).role != at.team.role)
      return;
    any = true;
    per_thread |= copy.getPerThread();
  });
  if (any) wait_group(at, Queue::bulk_read, 0, per_thread);
}

void emit_prologue(Lowering& at, bool has_cluster_barrier) {
  const SmallVector<BarriersOp> groups = collect<BarriersOp>(at.launch);
  if (!groups.empty() || !at.tensor_maps.empty()) {
    at.in_leader(false, [&] {
      for (Value map : at.tensor_maps.keys()) at.ptx("prefetch.tensormap [$0];", {}, map);
      for (BarriersOp group : groups) {
        at.where = group.getLoc();
        for (unsigned index = 0; index < group.getCount(); ++index)
          at.ptx(fmt::format("mbarrier.init.shared.b64 [$0 + {}], {};", 8 * index,
                             group.getArrivals()),
                 {}, at.shared_address(group));
      }
      if (!groups.empty() && has_cluster_barrier) at.emit<NVVM::FenceMbarrierInitOp>();
    });
  }
  at.where = at.launch.getLoc();
  if (has_cluster_barrier) at.emit<NVVM::ClusterArriveRelaxedOp>(UnitAttr());
  if (!groups.empty()) at.sync_team();
}

int entry_registers(LaunchOp launch) {
  const SmallVector<RoleOp> roles = collect<RoleOp>(launch);
  if (!target_of(launch).register_budgets ||
      llvm::none_of(roles, [](RoleOp role) { return role.getRegisters() > 0; }))
    return 0;
  const int threads = static_cast<int>(launch.getWarps()) * 32;
  const int entry = registers_at_start(threads / 32, static_cast<int>(launch.getOccupancy()));
  int total = 0;
  for (RoleOp role : roles)
    total += static_cast<int>(role.getWarps() * role.getCopies() * 32 *
                              (role.getRegisters() ? role.getRegisters() : entry));
  if (total > entry * threads)
    fail(roles.back(),
         "role: the budgets come to {} registers, and the block's {} threads start with {}", total,
         threads, entry * threads);
  return entry;
}

}  // namespace kiln::ir
