#pragma once

#include "compiler/analysis/access.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/distribution.h"

// Who touches which memory, and how.
namespace kiln::ir {

/// One operation's access to one tensor.
struct Touch {
  Operation* op = nullptr;
  Value root;
  Value window;  ///< Null for scratch.
  bool writes = false;
  bool async_proxy = false;  ///< By TMA or wgmma.
  bool per_thread = false;   ///< Or in another block: either way, the author synchronises.
};

SmallVector<Touch, 2> touches_of(Operation* op);
/// In program order.
SmallVector<Touch> touches_on(AllocOp alloc);
/// Every access in the launch to a global tensor of the same resource.
SmallVector<Touch> touches_on(GlobalOp tensor, LaunchOp launch);

/// The axis of a shared tensor that has, or that its copies need to have, stride 1.
std::optional<int> fixed_inner_axis(AllocOp alloc);

/// On a load whose tile is to stay in registers for its products.
inline constexpr llvm::StringLiteral held_attribute = "kiln.held";
/// Whether a product's operand is a window, or a load that it could read in place of the tile.
bool comes_from_memory(Value operand);
/// On a launch whose stages take only the shared memory that its other buffers leave.
inline constexpr llvm::StringLiteral fitted_attribute = "kiln.fitted";
/// Whether a warpgroup's asynchronous product may read a buffer that is added for it in its block.
/// It must end before the block's next run overwrites that, and there must be room until then.
bool may_read_local_buffer(MmaOp product);
/// Whether the target's tensor memory holds all the launch's accumulators at once, and the left
/// operands that come from registers.
bool fit_in_tensor_memory(LaunchOp launch);
/// The queue whose groups count an asynchronous product or copy; none if a barrier does.
std::optional<Queue> queue_of(Operation* op);
/// Which thread copies which 16 bytes, by `cp.async`.
ThreadsAttr cp_async_layout(CopyOp copy);

/// The adjacent roles that `role` is one of, in order. They run side by side.
SmallVector<RoleOp> roles_beside(RoleOp role);
inline int warp_after(RoleOp role) {
  return static_cast<int>(role.getFirstWarp() + role.getWarps() * role.getCopies());
}
/// Which copy of its role a thread of `team` is in.
inline Value copy_of_role(IrBuilder& at, const Team& team) {
  return at.div(at.add(at.emit<IdOp>(Id::warp, true), -team.first_warp), team.warps);
}

/// Whether it loads from a global tensor that stays the same while the launch runs.
bool loads_constant(Operation* op);

/// Whether a role only waits on barriers and issues TMA copies, so that one thread can play it.
bool is_single_threaded(RoleOp role);
bool reaches_other_blocks(Operation* op);
/// On barriers whose block waits, before it exits, for all that other blocks do to them.
inline constexpr llvm::StringLiteral drained_attribute = "kiln.drained";

/// A step of a reduction or scan that goes through shared memory.
struct SharedStep {
  PlacedDigit digit;
  SmallVector<PlacedDigit> kept;  ///< The digits whose threads hold different partial results.
  int64_t items = 0;              ///< Partial results in each thread.

  int64_t slots() const;
};
/// One step for each digit on `axis` that shuffles cannot reach.
SmallVector<SharedStep> shared_steps(const Distribution& tile, int axis, bool scan);

/// Whether an operation that rearranges tiles has to move elements from thread to thread.
bool crosses_threads(Operation* op);
/// Whether each thread holds the elements of `source` that its share of `part` is, where `part`
/// starts at `begin` on `axis`.
bool holds_part(Type source, Type part, int axis, int64_t begin);

}  // namespace kiln::ir
