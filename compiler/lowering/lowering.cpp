// Rewrites a launch as the code of one thread, in which a tile is a list of registers:
//
//   %x = kiln.load <a> : tensor<512xf32>   =>   %x0, %x1, %x2, %x3 = "ld.global.v4.b32 ..."
//   %y = arith.addf %x, %x                      %y0 = arith.addf %x0, %x0; %y1 = ...

#include "compiler/lowering/lowering.h"

#include "compiler/analysis/storage.h"
#include "compiler/passes/passes.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::ir {

Lowering::Lowering(LaunchOp launch_op)
    : Emitter(launch_op), launch(launch_op), target(target_of(launch_op)), team(launch_op) {}

Registers Lowering::registers_of(Value value) const {
  if (isa<TokenType>(value.getType())) return {};
  return is_tile(value) ? registers_.at(value) : Registers{value};
}

void Lowering::set(Value value, Registers registers) {
  if (is_tile(value)) {
    registers_[value] = std::move(registers);
  } else if (!registers.empty()) {
    value.replaceAllUsesWith(registers.front());
  }
}

Distribution Lowering::distribution_of(Value value) const {
  return is_tile(value) ? Distribution(value.getType()) : Distribution(Digit{team.threads()}, {});
}

Value Lowering::register_at(Value tile, ArrayRef<int64_t> offset) const {
  if (!is_tile(tile)) return tile;
  Point own(offset);
  for (auto [coordinate, extent] : llvm::zip_equal(own, shape_of(tile)))
    if (extent == 1) coordinate = 0;
  auto [entry, is_new] = distributions_.try_emplace(tile.getType(), tile.getType());
  // A register that would only ever hold padding is not kept; any other stands in for it.
  return registers_.at(tile)[entry->second.register_at(own).value_or(0)];
}

Value Lowering::at_entry(Value& cached, function_ref<Value()> make_value) {
  if (cached) return cached;
  const InsertionGuard guard(*this);
  const Location user = std::exchange(where, launch.getLoc());
  setInsertionPoint(entry_);
  cached = make_value();
  where = user;
  return cached;
}

Value Lowering::block_thread() {
  return at_entry(thread_, [&] { return special_register(Id::thread); });
}

Value Lowering::block_warp() {
  return at_entry(warp_, [&] { return shuffle("idx", div(block_thread(), 32), i32(0)); });
}

Value Lowering::cluster_rank() {
  if (launch.getCluster() == 1) return i32(0);
  return at_entry(rank_, [&] { return special_register(Id::cluster_rank); });
}

Value Lowering::thread() {
  const Value in_role = add(block_thread(), -32 * team.first_warp);
  return team.role ? rem(in_role, team.threads()) : in_role;
}

Value Lowering::role_copy() {
  return team.copies == 1 ? i32(0) : div(add(block_warp(), -team.first_warp), team.warps);
}

Value Lowering::digit_of(const PlacedDigit& digit, Value of_thread) {
  return rem(div(of_thread ? of_thread : thread(), digit.place), digit.extent);
}

SmallVector<Value> Lowering::first_of(const Distribution& tile, Value of_thread) {
  SmallVector<Value> first(tile.rank(), i32(0));
  for (const PlacedDigit& digit : tile.digits())
    if (digit.axis != Digit::nowhere)
      first[digit.axis] = add(first[digit.axis], mul(digit_of(digit, of_thread), digit.step));
  return first;
}

Value Lowering::is_owner(const Distribution& tile) {
  Value owner;
  if (single_threaded) return owner;
  for (const PlacedDigit& digit : tile.digits_on(Digit::nowhere))
    owner = both(owner, equal(digit_of(digit), 0));
  return owner;
}

Value Lowering::in_tile(const Distribution& tile, ArrayRef<Value> first, ArrayRef<int64_t> offset) {
  Value inside;
  for (int axis = 0; axis < tile.rank(); ++axis)
    if (tile.last_first(axis) + offset[axis] >= tile.shape()[axis])
      inside =
          both(inside, below(first[axis], std::max<int64_t>(0, tile.shape()[axis] - offset[axis])));
  return inside;
}

void Lowering::in_leader(bool per_thread, function_ref<void()> body) {
  if (single_threaded || per_thread) return body();
  if (!target.tma) return when(equal(thread(), 0), body);
  when(equal(rem(add(block_warp(), -team.first_warp), team.warps), 0),
       [&] { when(elect(), body); });
}

void Lowering::sync_team() {
  if (team.warps == 1) {
    sync_warp();
  } else if (!team.role) {
    sync_block();
  } else {
    // Barriers 1 to 7 are the author's.
    int id = 8;
    for (Operation* op = team.role->getPrevNode(); isa_and_nonnull<RoleOp>(op);
         op = op->getPrevNode())
      if (auto earlier = cast<RoleOp>(op); earlier.getWarps() > 1) id += earlier.getCopies();
    if (id + team.copies > 16)
      fail(team.role, "roles need more than the 8 barriers that there are for them");
    sync_threads(add(role_copy(), id), team.threads());
  }
}

Value Lowering::shared_address(Operation* allocation) {
  const Value base = at_entry(shared_base_, [&] {
    return ptx("mov.u32 $0, shared_memory;", getI32Type(), {}, {.pure = true}).front();
  });
  Value address = add(base, allocation->getAttrOfType<IntegerAttr>("offset").getInt());
  if (auto alloc = dyn_cast<AllocOp>(allocation); alloc && Team(alloc).copies > 1) {
    const Storage storage(alloc);
    address = add(address, mul(role_copy(), round_up(storage.bytes(), storage.alignment())));
  }
  return address;
}

Value Lowering::barrier_address(Value barriers, Value index) {
  return add(shared_address(barriers.getDefiningOp()), mul(index, 8));
}

Value Lowering::in_block(Value address, Value rank) {
  return ptx("mapa.shared::cluster.u32 $0, $1, $2;", getI32Type(), {address, rank}, {.pure = true})
      .front();
}

Value Lowering::cache_policy(Caching caching) {
  if (caching != Caching::streaming && caching != Caching::keep) return {};
  return ptx(fmt::format("createpolicy.fractional.L2::evict_{}.b64 $0, 1.0;",
                         caching == Caching::keep ? "last" : "first"),
             getI64Type(), {}, {.pure = true})
      .front();
}

void Lowering::lower_block(Block& block) {
  const SmallVector<Operation*> ops(llvm::make_pointer_range(block));
  const InsertionGuard guard(*this);
  for (const auto* next = ops.begin(); next != ops.end(); ++next) {
    setInsertionPoint(*next);
    where = (*next)->getLoc();
    if (auto role = dyn_cast<RoleOp>(*next)) {
      next = llvm::find(ops, lower_roles(*this, role));
    } else {
      lower_operation(*next);
    }
  }
}

void Lowering::lower_operation(Operation* op) {
  if (op == entry_ || isa<YieldOp>(op)) return;
  if (is_control(op)) return lower_control(*this, op);
  if (isa<UnrealizedConversionCastOp>(op)) {  // Barriers convert to their address.
    finished.push_back(op);
    return set(op->getResult(0), {shared_address(op->getOperand(0).getDefiningOp())});
  }
  if (!isa<KilnDialect>(op->getDialect()) && llvm::none_of(op->getResults(), is_tile)) return;
  finished.push_back(op);
  llvm::TypeSwitch<Operation*>(op)
      .Case<PtxOp, ReduceOp, ScanOp, LoadOp, StoreOp, AddressOp, AtomicOp, MmaOp, WaitOp, CopyOp,
            PrintOp, CheckOp, AnyNearbyOp>([&](auto typed) { lower(*this, typed); })
      .Case<SplatOp, ItemOp, IotaOp, BroadcastOp, ReshapeOp, PermuteOp, ExtractOp, ConcatOp,
            FragmentOp, AssembleOp>([&](auto) { lower_movement(*this, op); })
      .Case<IdOp, WaitGroupOp, ArriveOp, AwaitOp, SyncOp, ClusterStartedOp, FenceOp, GridControlOp>(
          [&](auto) { with_timer(*this, op, [&] { lower_schedule(*this, op); }); })
      .Case<TmemLoadOp, TmemStoreOp, TmemMmaOp, TmemCommitOp>(
          [&](auto) { lower_tensor_memory(*this, op); })
      .Case<TryCancelOp, CancelledOp>([&](auto) { lower_launch_control(*this, op); })
      // Their users look through them, so they last until the end.
      .Case<AssumeOp, GlobalOp, AllocOp, WindowOp, BarriersOp, TmemAllocOp, NoTokenOp>([](auto) {})
      .Default([&](Operation*) {
        if (!is_elementwise(op)) fail(op, "cannot lower {}", op->getName().getStringRef().str());
        lower_elementwise(*this, op);
      });
}

void Lowering::lower_launch() {
  Block& body = *launch.getBody();
  setInsertionPointToStart(&body);
  entry_ = i32(0).getDefiningOp();
  const bool has_cluster_barrier = !collect<ClusterStartedOp>(launch).empty();
  start_timers(*this);
  lower_block(body);
  where = launch.getLoc();
  setInsertionPointToEnd(&body);
  drain_bulk_copies(*this, body);
  finish_timers(*this);
  close_tensor_memory(*this);
  setInsertionPointAfter(entry_);
  open_tensor_memory(*this);
  emit_prologue(*this, has_cluster_barrier);
  for (auto [role_body, before] : bodies)
    before->getBlock()->getOperations().splice(before->getIterator(), role_body->getOperations());
  for (Operation* op : finished) {
    if (auto assume = dyn_cast<AssumeOp>(op)) assume.replaceAllUsesWith(assume.getValue());
  }
  for (Operation* op : finished) op->dropAllReferences();
  for (Operation* op : finished) {
    op->dropAllDefinedValueUses();
    op->erase();
  }
}

void lower_tiles(LaunchOp launch) {
  // Loaded only now, since a call that finds its kernel in the cache would pay for it too.
  launch.getContext()->getOrLoadDialect("nvvm");
  Builder builder(launch);
  launch->setAttr(notes_attribute,
                  builder.getStringAttr(describe_for_simulator(launch, entry_name(launch))));
  if (const int registers = entry_registers(launch))
    launch->setAttr(registers_attribute, builder.getI32IntegerAttr(registers));
  mark_lasting_operands(launch);
  Lowering(launch).lower_launch();
}

}  // namespace kiln::ir
