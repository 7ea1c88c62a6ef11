#pragma once

#include <vector>

#include "kiln/runtime/kernel.h"

namespace kiln::detail {

/// Every kernel that `define` has made in this process, in order.
KILN_API std::vector<Kernel> defined_kernels();

}  // namespace kiln::detail
