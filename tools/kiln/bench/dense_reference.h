#pragma once

#include "tools/kiln/bench/reference.h"

namespace kiln::bench {

/// For `matmul`, `matmul_plain`, `gemv` and `linear`; empty for any other kernel.
Reference dense_reference(const std::string& kernel, const Problem& problem);

}  // namespace kiln::bench
