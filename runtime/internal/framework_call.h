#pragma once

#include "kiln/runtime/kernel.h"

namespace kiln::detail {

/// Launches and gives 0, unless the call needs workspace: then it only gives the bytes. A framework
/// that has its own allocator thus pays for one look-up, not two, where there is none to allocate.
KILN_API size_t launch_unless_workspace_is_needed(const Kernel& kernel, Device& device,
                                                  void* stream, const Call& call);

}  // namespace kiln::detail
