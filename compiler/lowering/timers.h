#pragma once

#include "compiler/lowering/lowering.h"

// Timers around each wait, for `timeline`. They emit nothing unless the program asks for them.
namespace kiln::ir {

/// These two come first and last in a launch.
void start_timers(Lowering& at);
void finish_timers(Lowering& at);
/// Runs `lower`, between two readings of the clock if `op` waits.
void with_timer(Lowering& at, Operation* op, function_ref<void()> lower);

}  // namespace kiln::ir
