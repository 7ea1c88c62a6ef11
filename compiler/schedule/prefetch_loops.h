#pragma once

#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// Pipelines the innermost loops that hold `feeds` with no producer role, or else gives false.
bool prefetch_loops(LaunchOp launch, ArrayRef<Feed> feeds);

/// Likewise for the innermost loops of a launch that has no products.
void prefetch_streams(LaunchOp launch);

/// With no producer, a left operand that a loop does not change stays in registers. Where that
/// would spill, this has each iteration read it from shared memory instead.
void stage_held_operands(LaunchOp launch);

}  // namespace kiln::ir
