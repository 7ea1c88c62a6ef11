#pragma once

#include "compiler/ir/facts.h"

namespace kiln::ir {

/// Why the warpgroups of a launch cannot each work alone on a share of its products' rows; empty
/// if they can. The producer makes the `draws` for them all.
std::string obstacle_to_split(LaunchOp launch, ArrayRef<AtomicOp> draws);

/// Gives each warpgroup of `consumer` such a share, as a copy of the role.
void split_rows(RoleOp consumer);

}  // namespace kiln::ir
