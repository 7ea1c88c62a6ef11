#pragma once

#include "compiler/ir/facts.h"

namespace kiln::ir {

/// Why the warpgroups of a launch cannot each work alone on a share of its products' rows; empty
/// if they can. The producer makes the `draws` for them all.
std::string obstacle_to_split(LaunchOp launch, ArrayRef<AtomicOp> draws);

/// Stores and atomics, each with its axis that has the products' rows.
using RowWrites = SmallVector<std::pair<Operation*, int>>;
/// To be found before products read their stages in place, which parts them from the other uses of
/// their operands.
RowWrites find_row_writes(RoleOp consumer);

/// Gives each warpgroup of `consumer` such a share, as a copy of the role.
void split_rows(RoleOp consumer, const RowWrites& writes);

}  // namespace kiln::ir
