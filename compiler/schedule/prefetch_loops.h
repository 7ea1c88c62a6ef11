#pragma once

#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// Pipelines the innermost loops that hold `feeds` with no producer role, or else gives false.
bool prefetch_loops(LaunchOp launch, ArrayRef<Feed> feeds);

/// Likewise for the innermost loops of a launch that has no products.
void prefetch_streams(LaunchOp launch);

}  // namespace kiln::ir
