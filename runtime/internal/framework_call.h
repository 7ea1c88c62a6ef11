#pragma once

#include "runtime/kernel.h"

namespace kiln::detail {

/// What a framework must see to before a call is launched.
struct Needs {
  size_t workspace_bytes = 0;   ///< It allocates them itself.
  uint64_t written_inputs = 0;  ///< A bit for each parameter. It may track or forbid writes.

  bool any() const { return workspace_bytes > 0 || written_inputs != 0; }
};

/// Launches if the call needs nothing, and otherwise only gives its needs. Most calls thus pay for
/// one look-up, not two.
KILN_API Needs launch_unless_it_has_needs(const Kernel& kernel, Device& device, void* stream,
                                          const Call& call);

}  // namespace kiln::detail
