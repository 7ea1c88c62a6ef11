#pragma once

#include "compiler/ir/dialect.h"
#include "runtime/kernel.h"

// A schedule as part of a configuration, which users write and the tuner stores. A field's name
// there begins with "schedule_" for a kernel's first launch, "schedule2_" for its second, and so
// on.
namespace kiln::ir {

/// Writes on each launch the fields that the current configuration has for it.
void settle_schedules(ModuleOp module);

/// The schedules that rank just below the best, unless any is settled. It uses the module up.
std::vector<Configuration> runners_up_of(ModuleOp module, bool may_split_sums);

}  // namespace kiln::ir
