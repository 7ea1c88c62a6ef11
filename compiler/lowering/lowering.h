#pragma once

#include "compiler/analysis/access.h"
#include "compiler/ir/distribution.h"
#include "compiler/lowering/emitter.h"

namespace kiln::ir {

/// What the lowerings of all operations share: the registers of each tile, and this thread's place.
/// Each lowering emits before its operation, which is erased at the end.
class Lowering : public Emitter {
 public:
  explicit Lowering(LaunchOp launch);

  void lower_launch();
  void lower_block(Block& block);

  /// A scalar is its own register, replicated in all threads.
  Registers registers_of(Value value) const;
  void set(Value value, Registers registers);
  Distribution distribution_of(Value value) const;
  /// The register that holds `offset`, of a tile that broadcasts to the shape that `offset` is in.
  Value register_at(Value tile, ArrayRef<int64_t> offset) const;

  /// Within the block. The warp's index is one that ptxas knows to be uniform.
  Value block_thread();
  Value block_warp();
  Value cluster_rank();
  Value lane() { return bit_and(block_thread(), 31); }
  /// Within the team.
  Value thread();
  Value role_copy();
  Value digit_of(const PlacedDigit& digit, Value of_thread = {});
  /// The coordinates of a thread's first element.
  SmallVector<Value> first_of(const Distribution& tile, Value of_thread = {});
  /// Whether this thread is the first of its replicas. Null if it always is.
  Value is_owner(const Distribution& tile);
  /// Whether the register at `offset` is in the tile, and not padding.
  Value in_tile(const Distribution& tile, ArrayRef<Value> first, ArrayRef<int64_t> offset);

  /// Runs `body` in one thread of the team, always the same, unless one thread runs anyway.
  void in_leader(bool per_thread, function_ref<void()> body);
  void sync_team();
  /// Of an `alloc`, for this copy of its role, or of `barriers`.
  Value shared_address(Operation* allocation);
  Value barrier_address(Value barriers, Value index);
  Value in_block(Value address, Value rank);
  /// The operand of `.L2::cache_hint`, or null for the standard policy.
  Value cache_policy(Caching caching);

  LaunchOp launch;
  const Target& target;
  Team team;
  bool single_threaded = false;               ///< One thread plays the role.
  llvm::MapVector<Value, Value> tensor_maps;  ///< Each with whether its tensor is empty.
  SmallVector<Operation*> finished;           ///< To be erased at the end.
  /// The bodies of roles, and where each goes at the end. Until then they tell their operations'
  /// team.
  SmallVector<std::pair<Block*, Operation*>> bodies;

 private:
  void lower_operation(Operation* op);
  /// Makes a value once, at the start of the launch.
  Value at_entry(Value& cached, function_ref<Value()> make_value);

  DenseMap<Value, Registers> registers_;
  mutable DenseMap<Type, Distribution> distributions_;
  Operation* entry_ = nullptr;  // Marks the end of what is made at the start of the launch.
  Value thread_, warp_, rank_, shared_base_;
};

// control.cpp
void lower_control(Lowering& at, Operation* op);
// votes.cpp
void lower(Lowering& at, AnyNearbyOp op);
void lower_mostly_one(Lowering& at, arith::MulFOp op);
// elementwise.cpp
void lower_elementwise(Lowering& at, Operation* op);
void lower(Lowering& at, PtxOp op);
// quotients.cpp
/// False if the division is better done an element at a time.
bool lower_quotients(Lowering& at, arith::DivFOp op);
// movement.cpp
void lower_movement(Lowering& at, Operation* op);
// combining.cpp
void lower(Lowering& at, ReduceOp op);
void lower(Lowering& at, ScanOp op);
// accesses.cpp and atomics.cpp
void lower(Lowering& at, LoadOp op);
void lower(Lowering& at, StoreOp op);
void lower(Lowering& at, AddressOp op);
void lower(Lowering& at, AtomicOp op);
// products.cpp
void lower(Lowering& at, MmaOp op);
void lower(Lowering& at, WaitOp op);
// tensor_memory.cpp
void lower_tensor_memory(Lowering& at, Operation* op);
/// Allocates the launch's tensor memory, and frees it. Both are for all of the block's threads.
void open_tensor_memory(Lowering& at);
void close_tensor_memory(Lowering& at);
// copies.cpp
void lower(Lowering& at, CopyOp op);
// schedule.cpp
void lower_schedule(Lowering& at, Operation* op);
/// Returns the last of the adjacent roles.
Operation* lower_roles(Lowering& at, RoleOp first);
void emit_prologue(Lowering& at, bool has_cluster_barrier);
/// The registers that each thread starts with if roles have budgets, which it checks; else 0.
int entry_registers(LaunchOp launch);
/// Before threads exit, the copies that read their shared memory must be over.
void drain_bulk_copies(Lowering& at, Block& body);
/// Marks the products whose left operands ptxas might overwrite, while their tiles can be followed.
void mark_lasting_operands(LaunchOp launch);
void finish_earlier_accumulator(Lowering& at, MmaOp op);
// nvvm.cpp
void lower_launch_control(Lowering& at, Operation* op);
// timers.cpp, for `timeline`. They emit nothing unless the program asks for them.
/// These two come first and last in a launch.
void start_timers(Lowering& at);
void finish_timers(Lowering& at);
/// Runs `lower`, between two readings of the clock if `op` waits.
void with_timer(Lowering& at, Operation* op, function_ref<void()> lower);
// debugging.cpp
void lower(Lowering& at, PrintOp op);
void lower(Lowering& at, CheckOp op);
/// Comment lines that let the simulator name roles and shared tensors.
std::string describe_for_simulator(LaunchOp launch, StringRef entry);

}  // namespace kiln::ir
