#pragma once

#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// The launch's only innermost loop of products, or null.
scf::ForOp loop_of_sums(ArrayRef<Feed> feeds);
/// Why blocks cannot share the iterations of the launch's loop; empty if they can.
std::string obstacle_to_parts(LaunchOp launch, ArrayRef<Feed> feeds);
/// Gives each block's work to a cluster of so many.
void split_sums(LaunchOp launch, ArrayRef<Feed> feeds, int parts);

// What every split of a loop's sums needs.
Registers used_results(scf::ForOp loop);
Value zeros_like(IrBuilder& at, Value tile);
/// Only the first part may count what the sums start with.
void start_from_zero_unless(IrBuilder& at, scf::ForOp loop, Value is_first);
/// Adds to each of `sums` its parts from `begin` to before `end`, in that order.
Registers add_parts(IrBuilder& at, Value begin, Value end, ValueRange sums,
                    function_ref<Value(size_t sum, Value part)> load);

}  // namespace kiln::ir
