#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>

#include "compiler/ir/dialect.h"
#include "compiler/targets/target.h"

// Small questions about the IR that several passes ask.
namespace kiln::ir {

/// On a program whose index type is i64, when every extent still fits in 32 bits.
inline constexpr llvm::StringLiteral short_axes_attribute = "short_axes";
/// On a program that is to check, as it runs, what the analyses found out about it.
inline constexpr llvm::StringLiteral check_facts_attribute = "check_facts";
/// On a program that is to time its waits, for `timeline`. It counts the places that are timed.
inline constexpr llvm::StringLiteral timers_attribute = "timers";
/// On a loop whose author has promised `independent_trips`.
inline constexpr llvm::StringLiteral independent_attribute = "kiln.independent";
/// On a lowered launch and its function: comments for the PTX, each thread's first registers, and
/// the blocks that must fit on an SM.
inline constexpr llvm::StringLiteral notes_attribute = "kiln.notes";
inline constexpr llvm::StringLiteral registers_attribute = "nvvm.maxnreg";
inline constexpr llvm::StringLiteral occupancy_attribute = "nvvm.minctasm";

inline bool is_tile(Value value) { return isa<RankedTensorType>(value.getType()); }
inline bool is_elementwise(Operation* op) { return op->hasTrait<OpTrait::Elementwise>(); }
inline bool only_rearranges(Operation* op) { return isa<BroadcastOp, ReshapeOp, PermuteOp>(op); }
/// A loop, a branch or one of their terminators.
inline bool is_control(Operation* op) { return isa<scf::SCFDialect>(op->getDialect()); }
/// The grid's axis whose block index it gives, or -1.
inline int grid_axis_of(IdOp op) {
  return op.getId() >= Id::block_x && op.getId() <= Id::block_z
             ? static_cast<int>(op.getId()) - static_cast<int>(Id::block_x)
             : -1;
}
/// Of a tile or a window; empty for a scalar.
ArrayRef<int64_t> shape_of(Value value);
ThreadsAttr layout_of(Value tile);
inline int bytes_of(Type element) { return (element.getIntOrFloatBitWidth() + 7) / 8; }
/// The 32-bit words of a whole tile; 0 for a window or null.
inline int64_t words_in(Value tile) {
  return tile && is_tile(tile) ? product(shape_of(tile)) * bytes_of(getElementTypeOrSelf(tile)) / 4
                               : 0;
}

std::optional<int64_t> constant_of(Value value);
bool is_zero(Value tile);
/// Whether a launch plan can evaluate `op`, given its operands.
bool is_host_operation(Operation* op);
/// Whether `value` is computed by the launch plan.
bool is_host_value(Value value);

const Target& target_of(Operation* op);
/// Only data-centre cards multicast in hardware.
inline bool can_multicast(LaunchOp launch) {
  return launch.getCluster() > 1 && (target_of(launch).wgmma || target_of(launch).tensor_memory);
}
/// The program's name as a PTX identifier, numbered from the second launch on.
std::string entry_name(LaunchOp launch);

/// The threads that run an operation together: a copy of its role, or else the block.
struct Team {
  explicit Team(Operation* op);
  int threads() const { return warps * 32; }

  RoleOp role;
  int first_warp = 0, warps = 0, copies = 1;
};

/// "file:line".
std::string describe(Location where);
/// Throws an `Error` that begins with the author's file and line.
[[noreturn]] void fail(Location where, const std::string& message);
template <class... Arguments>
[[noreturn]] void fail(Operation* op, fmt::format_string<Arguments...> format,
                       Arguments&&... arguments) {
  fail(op->getLoc(), fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// The operations of one kind, in program order, for a loop that changes the IR.
template <class Op>
SmallVector<Op> collect(Operation* root) {
  SmallVector<Op> found;
  root->walk<WalkOrder::PreOrder>([&](Op op) { found.push_back(op); });
  return found;
}

/// The first and the last operation of `block` that is, or holds, one of `ops`; null if none does.
std::pair<Operation*, Operation*> span_in(Block& block, ArrayRef<Operation*> ops);

/// Whether `op` is, or has within it, an operation of one of these kinds.
template <class... Ops>
bool holds(Operation& op) {
  return op.walk([](Operation* inner) { return WalkResult(failure(isa<Ops...>(inner))); })
      .wasInterrupted();
}

}  // namespace kiln::ir
