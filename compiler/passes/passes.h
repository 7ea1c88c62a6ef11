#pragma once

#include "compiler/ir/dialect.h"

// Each pass makes one decision, and fills in only what the author left open. A pass reports an
// author's mistake by throwing. passes.cpp gives their order.
namespace kiln::ir {

/// Marks the scalar accesses that differ from thread to thread, and refuses such tile operations.
void mark_threads(LaunchOp launch);
/// Parts the resources of accesses that are provably apart, and marks the constant tensors.
void split_resources(LaunchOp launch);
/// Makes each loop of products a `for` whose offsets follow from its counter, if it can.
void count_loops(LaunchOp launch);
/// Makes indices that only count up an axis of their window.
void fold_indices(LaunchOp launch);
/// Drops the parts of masks that only restate edges.
void drop_edge_masks(LaunchOp launch);
/// Adds an `assume` for what only data flow shows of a window's place.
void state_facts(LaunchOp launch);
/// Transposes a loop's product whose right operand is computed.
void swap_operands(LaunchOp launch);
/// Gives the launch enough warps for its largest tile, in whole warpgroups for its products.
void choose_warps(LaunchOp launch);
/// Gives each `mma` an atom, and puts its operands where that atom reads them.
void choose_atoms(LaunchOp launch);
/// Scales a tile's maximum in place of its elements.
void defer_scaling(LaunchOp launch);
/// Marks the scaling of accumulators' rows, which a warp may often skip.
void skip_rescaling(LaunchOp launch);
/// Gives the operations that their author has marked, and what follows from them, to other roles.
void split_roles(LaunchOp launch);
/// Finds the schedule of a launch's loops of products.
void choose_schedule(LaunchOp launch);
/// Applies it, and lets loops load from global memory ahead of time.
void pipeline_loops(LaunchOp launch);
/// Puts a mask in a loop of products under a test of whether it hides anything.
void skip_masks(LaunchOp launch);
/// Turns pipelines into barriers, and into slots and parities that loops carry.
void lower_pipelines(LaunchOp launch);
/// Keeps a dependent launch from releasing the next one, or ending, before it has waited itself.
void order_launches(LaunchOp launch);
void prefetch_early(LaunchOp launch);
/// Gives each `copy` to TMA or `cp.async`, or turns it into a load and a store.
void choose_copies(LaunchOp launch);
/// Loads the indices of gathered copies an iteration ahead.
void look_ahead(LaunchOp launch);
/// Moves each `after` to the first point where its operand is known to be done.
void place_deferred(LaunchOp launch);
/// Gives every tile a layout, with a `convert` wherever two disagree.
void infer_layouts(LaunchOp launch);
/// Sends large stores that need a conversion through shared memory in slices, by TMA if it can.
void stage_stores(LaunchOp launch);
/// Gives shared memory to the operations that move data between threads.
void expand_exchanges(LaunchOp launch);
/// Turns each `wait` into a count of groups, and refuses reads of pending values.
void count_waits(LaunchOp launch);
/// Moves the accumulators of products that sum in tensor memory there, and their waits to barriers.
void place_accumulators(LaunchOp launch);
/// Gives each shared tensor its order, padding and swizzle.
void choose_storage(LaunchOp launch);
/// Gives each shared tensor and barrier its offset, overlaying those whose lifetimes are apart.
void allocate_shared(LaunchOp launch);
/// Gives each matrix in tensor memory its columns.
void allocate_tensor_memory(LaunchOp launch);
/// Orders the accesses that belong to a role, with barriers and proxy fences.
void place_barriers(LaunchOp launch);
/// Picks the instructions and library functions for math that LLVM has no exact form of.
void lower_math(LaunchOp launch);
/// Rewrites the launch as the scalar code of one thread.
void lower_tiles(LaunchOp launch);
/// Turns each division by one of the host's values into a product with its reciprocal.
void prepare_divisors(LaunchOp launch);
/// Makes the launch's body a function, whose parameters are the host values that it uses.
void outline_kernel(LaunchOp launch);

/// Whether `choose_atoms` would give a product to the warpgroups of so many warps.
bool suits_warpgroups(MmaOp op, int warps);

/// Notes a decision for `kiln compile --explain`.
void explain(Operation* op, const std::string& decision);

struct NamedPass {
  llvm::StringLiteral name;
  void (*run)(LaunchOp);
};
ArrayRef<NamedPass> all_passes();

}  // namespace kiln::ir
