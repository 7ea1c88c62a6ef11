#pragma once

#include "tests/kernels/harness.h"

namespace kiln::test {

/// Holds the outputs of one of `library_trials` to values that the host computes from its inputs.
/// It serves the kernels that `kiln bench` has no reference for, and fails for any other.
void check_on_host(const Trial& trial, const std::vector<Data>& outputs);

/// The part of that for the fused operators and their backward kernels. False for any other kernel.
bool check_fused(const Trial& trial, const std::vector<Data>& outputs);

}  // namespace kiln::test
