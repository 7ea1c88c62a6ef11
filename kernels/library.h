#pragma once

#include <span>

#include "../runtime/kernel.h"

namespace kiln {

/// The library's kernels; docs/kernels.md describes them.
KILN_API std::span<const Kernel> library();
/// Throws if there is none of that name.
KILN_API const Kernel& library_kernel(std::string_view name);

}  // namespace kiln
