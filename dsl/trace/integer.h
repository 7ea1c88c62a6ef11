#pragma once

#include "compiler/layout/layout.h"
#include "dsl/core/value.h"

// The kernel's values as the run-time leaves of layouts.
namespace kiln::detail {

/// Unlike `as_int`, this takes a tile too, and keeps a constant as it is.
Int traced_int(const Value& value);
/// Refuses the kernel, the call or the launch, whichever first knows that `condition` is 0.
void require_leaf(const Int& condition, const std::string& message);
/// Whether one of the integers is computed from a thread's index.
bool depends_on_thread(const IntTuple& coordinate);

}  // namespace kiln::detail
