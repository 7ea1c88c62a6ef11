#pragma once

#include "compiler/schedule/schedule.h"

namespace kiln::ir {

/// Applies a schedule's lags, overlap and turns to a block of products that acquires its stages and
/// does not yet release them. `turns` is the pipeline for them, or null.
void reorder(Block& block, const Schedule& schedule, Value turns);
/// Starts a short iteration's loads of single numbers, such as scales, before its wait for a stage,
/// which hides their latency.
void load_scalars_before(AcquireOp wait);

}  // namespace kiln::ir
