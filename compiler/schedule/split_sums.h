#pragma once

#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// Why blocks cannot share the iterations of the launch's loop; empty if they can.
std::string obstacle_to_parts(LaunchOp launch, ArrayRef<Feed> feeds);
/// Gives each block's work to a cluster of so many.
void split_sums(LaunchOp launch, ArrayRef<Feed> feeds, int parts);

}  // namespace kiln::ir
