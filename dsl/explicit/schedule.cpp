#include "dsl/schedule.h"

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/threads.h"
#include "dsl/tiled.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

constexpr int max_arrivals = (1 << 20) - 1;

/// The first free warp. Roles with only declarations and arithmetic between them become adjacent.
int join_earlier_roles(mlir::Block& body) {
  llvm::SmallVector<mlir::Operation*> between;
  auto op = body.rbegin();
  for (; op != body.rend() && !llvm::isa<ir::RoleOp>(*op); ++op) {
    if (!mlir::isMemoryEffectFree(&*op) &&
        !llvm::isa<ir::AllocOp, ir::BarriersOp, ir::PipelineOp>(*op))
      return 0;
    between.push_back(&*op);
  }
  if (op == body.rend()) return 0;
  auto last = llvm::cast<ir::RoleOp>(*op);
  mlir::Operation* first = last;
  while (llvm::isa_and_nonnull<ir::RoleOp>(first->getPrevNode())) first = first->getPrevNode();
  for (mlir::Operation* moved : llvm::reverse(between)) moved->moveBefore(first);
  return static_cast<int>(last.getFirstWarp() + last.getWarps() * last.getCopies());
}

void check_role(const RoleOptions& options, int first_warp, const LaunchState& launch) {
  ir::LaunchOp op = launch.op;
  const int64_t most = launch.authors_warps ? op.getWarps() : 32;
  if (options.warps < 1 || options.copies < 1) reject("role: warps and copies must be positive");
  if (const int64_t total = first_warp + int64_t{options.warps} * options.copies; total > most)
    reject("role: the roles come to {} warps, and the block has at most {}", total, most);
  if (options.registers == 0) return;
  if (options.registers < 24 || options.registers > 256 || options.registers % 8 != 0)
    reject("role: a budget is 24 to 256 registers, in steps of 8, not {}", options.registers);
  if (first_warp % 4 != 0 || options.warps * options.copies % 4 != 0)
    reject(
        "role: a register budget needs whole groups of four warps, and this role has warps {} to "
        "{}",
        first_warp, first_warp + options.warps * options.copies - 1);
}

mlir::Value index_of(const Barrier& barrier) {
  Trace& trace = tracing();
  auto group = trace.get(barrier.group()).getDefiningOp<ir::BarriersOp>();
  const Value index = as_index(barrier.index(), "a barrier's index");
  if (const int64_t known = constant_of(index).value_or(0);
      group && (known < 0 || known >= group.getCount()))
    reject("'{}' has {} barriers, and none of index {}", group.getName().str(), group.getCount(),
           known);
  return trace.get(cast(index, i32));
}

void arrive(const Barrier& barrier, Location where, const Value& peer) {
  Trace& trace = Trace::in_launch(where, "arrive");
  const mlir::Value index = index_of(barrier),
                    rank = peer.defined() ? trace.get(cast(as_index(peer, "arrive_in"), i32))
                                          : nullptr;
  trace.emit<ir::ArriveOp>(trace.get(barrier.group()), index, rank);
}

Value start_copy(const Tensor& source, const Tensor& destination, const Barrier* barrier,
                 const CopyOptions& options) {
  Trace& trace = tracing();
  const bool loads = source.state().is_global();
  if (loads == destination.state().is_global() || source.state().peer.defined() ||
      destination.state().peer.defined())
    reject(
        "copy goes between global memory and this block's shared memory; otherwise load and store");
  if (source.dtype() != destination.dtype() ||
      tile_shape(source, "copy") != tile_shape(destination, "copy"))
    reject("copy: {} and {} differ", describe(source), describe(destination));
  if (loads ? options.add : barrier || options.multicast)
    reject(
        "copy: `add` is for copies to global memory, and barriers and `multicast` for copies from "
        "it");
  if (options.add && size_of(source.dtype()) < 4 && source.dtype() != f16 && source.dtype() != bf16)
    reject("copy: `add` does not work on {}", name_of(source.dtype()));
  const Selection from = select(source, "copy"), to = select(destination, "copy");
  if (!loads) trace.call.note_written(destination.state().resource);
  const mlir::Value group = barrier ? trace.get(barrier->group()) : nullptr,
                    index = barrier ? index_of(*barrier) : nullptr;
  const auto is_plain = [](const Selection& side) {
    return side.indices.empty() && !side.mask && !side.shape.empty();
  };
  if ((is_plain(from) || (loads && !from.shape.empty())) && is_plain(to))
    return trace.wrap(trace.emit<ir::CopyOp>(
                          trace.builder.getType<ir::TokenType>(), from.window, to.window, group,
                          index, options.allow_tma ? ir::Engine::any : ir::Engine::no_tma,
                          static_cast<ir::Caching>(options.cache), options.multicast, options.add,
                          false, false, from.indices, from.mask, from.index_axes),
                      boolean);
  const Value tile = load(source, {.cache = loads ? options.cache : Cache::standard});
  if (options.add)
    atomic_add(destination, tile, {.order = Order::relaxed});
  else
    store(destination, tile);
  if (barrier && group.getDefiningOp<ir::PipelineOp>())
    trace.emit<ir::CommitOp>(group, index, ir::Signal::once);
  else if (barrier)
    trace.emit<ir::ArriveOp>(group, index, mlir::Value(), false, true);
  return nothing_pending();
}

}  // namespace

void role(const RoleOptions& options, const std::function<void()>& body, Location where) {
  Trace& trace = Trace::in_launch(where, "a role");
  if (trace.scopes.innermost() != ScopeKind::launch)
    reject("a role belongs directly in its launch; put loops and conditions inside it");
  ir::LaunchOp launch = trace.launch->op;
  const int first_warp = join_earlier_roles(*launch.getBody());
  check_role(options, first_warp, *trace.launch);
  launch.setWarps(std::max<int>(static_cast<int>(launch.getWarps()),
                                first_warp + options.warps * options.copies));
  auto op = trace.emit<ir::RoleOp>(options.name, first_warp, options.warps, options.copies,
                                   options.registers);
  const int scope = trace.scopes.open_plain(ScopeKind::role, op.getRegion().emplaceBlock());
  body();
  Trace::at(where);
  trace.scopes.close(scope);
}

Value role_copy(Location where) {
  Trace& trace = Trace::in_launch(where, "role_copy");
  ir::RoleOp role = trace.scopes.role();
  if (!role || role.getCopies() == 1) return cast(0, i32);
  const Value warp = trace.wrap(trace.emit<ir::IdOp>(trace.type_of(i32), ir::Id::warp, true), u32);
  return cast((warp - role.getFirstWarp()) / role.getWarps(), i32);
}

RoleOptions current_role() {
  Trace& trace = Trace::in_launch(Location::current(), "current_role");
  if (ir::RoleOp role = trace.scopes.role())
    return {static_cast<int>(role.getWarps()), static_cast<int>(role.getRegisters()),
            static_cast<int>(role.getCopies()), role.getName()};
  if (trace.launch->op.getWarps() == 0) trace.launch->op.setWarps(RoleOptions().warps);
  return {.warps = static_cast<int>(trace.launch->op.getWarps())};
}

int cluster_size() {
  return static_cast<int>(
      Trace::in_launch(Location::current(), "cluster_size").launch->op.getCluster());
}

Value cluster_rank(Location where) {
  Trace& trace = Trace::in_launch(where, "cluster_rank");
  return cluster_size() == 1
             ? cast(0, i32)
             : trace.wrap(trace.emit<ir::IdOp>(trace.type_of(i32), ir::Id::cluster_rank), i32);
}

void sync_threads(Location where) {
  Trace::in_launch(where, "sync_threads").emit<ir::SyncOp>(false);
}
void sync_cluster(Location where) {
  Trace::in_launch(where, "sync_cluster").emit<ir::SyncOp>(true);
}

void sync_grid(Location where) {
  Trace& trace = Trace::in_launch(where, "sync_grid");
  if (!trace.launch->op.getCooperative()) reject("sync_grid needs a cooperative launch");
  if (trace.scopes.role())
    reject("sync_grid needs all of the block's threads, so it cannot be in a role");
  if (!trace.launch->grid_barrier)
    trace.launch->grid_barrier = trace.call.add_workspace({}, i64, true);
  const Tensor arrivals = *trace.launch->grid_barrier;
  const Value blocks = block_count(0) * block_count(1) * block_count(2);
  sync_threads();
  for (auto _ : when(thread() == 0)) {
    const Value end_of_round = (atomic_add(arrivals, 1) / blocks + 1) * blocks;
    for (auto _ : loop()) leave_if(load(arrivals, {.order = Order::acquire}) >= end_of_round);
  }
  sync_threads();
}

void wait_for_previous_launch(Location where) {
  Trace& trace = Trace::in_launch(where, "wait_for_previous_launch");
  if (trace.options.target->tma) trace.emit<ir::GridControlOp>(true);
}

void start_next_launch(Location where) {
  Trace& trace = Trace::in_launch(where, "start_next_launch");
  if (trace.options.target->tma) trace.emit<ir::GridControlOp>(false);
}

void Barrier::arrive(Location where) const { kiln::arrive(*this, where, {}); }
void Barrier::arrive_in(const Operand& rank) const { kiln::arrive(*this, rank.where, rank); }

void Barrier::wait(const Operand& parity) const {
  Trace& trace = Trace::in_launch(parity.where, "wait");
  const mlir::Value index = index_of(*this);
  const Value bit =
      parity.dtype() == boolean ? cast(parity, i32) : cast(as_index(parity, "a parity"), i32) & 1;
  trace.emit<ir::AwaitOp>(trace.get(group_), index, trace.get(bit));
}

Barriers::Barriers(int count, int arrivals, std::string_view name, Location where) {
  Trace& trace = Trace::in_launch(where, "a barrier");
  if (count < 1 || count > 1024) reject("an array has 1 to 1024 barriers, not {}", count);
  if (arrivals < 1 || arrivals > max_arrivals)
    reject("a barrier counts 1 to {} arrivals, not {}", max_arrivals, arrivals);
  group_ = trace.wrap(trace.emit<ir::BarriersOp>(trace.builder.getType<ir::BarriersType>(), name,
                                                 count, arrivals, mlir::IntegerAttr()),
                      boolean);
}

Value copy(const Tensor& source, const Tensor& destination, CopyOptions options, Location where) {
  Trace::in_launch(where, "copy");
  if (is_threads_own(source) || is_threads_own(destination)) {
    if (options.add || options.multicast)
      reject("copy: `add` and `multicast` are for tiles, not for a thread's own elements");
    return copy(CopyAtom(), source, destination, {.cache = options.cache}, where);
  }
  const std::optional<Barrier>& stage = destination.state().stage;
  if (!stage) return start_copy(source, destination, nullptr, options);
  start_copy(source, destination, &*stage, options);
  return nothing_pending();
}

void copy(const Tensor& source, const Tensor& destination, const Barrier& barrier,
          CopyOptions options, Location where) {
  Trace::in_launch(where, "copy");
  start_copy(source, destination, &barrier, options);
}

Value nothing_pending(Location where) {
  Trace& trace = Trace::in_launch(where, "nothing_pending");
  return trace.wrap(trace.emit<ir::NoTokenOp>(trace.builder.getType<ir::TokenType>()), boolean);
}

}  // namespace kiln
