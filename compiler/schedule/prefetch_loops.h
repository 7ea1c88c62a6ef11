#pragma once

#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// Pipelines the innermost loops that hold `feeds` with no producer role, or else gives false.
bool prefetch_loops(LaunchOp launch, ArrayRef<Feed> feeds);

}  // namespace kiln::ir
