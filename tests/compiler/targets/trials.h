#pragma once

#include "tests/kernels/harness.h"

namespace kiln::test {

Data half(const std::vector<int64_t>& shape);

bool needs_fp8(const Trial& trial);

/// A small call of each library kernel, ragged in every extent that its fastest path allows to be.
std::vector<Trial> library_trials();

}  // namespace kiln::test
