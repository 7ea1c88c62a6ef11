#pragma once

#include <map>

#include "tests/kernels/harness.h"

namespace kiln::test {

using Numbers = std::vector<double>;
using Tensors = const std::vector<Data>&;
/// Gives each output. It has the settings of its trial.
using Forward = std::function<std::vector<Numbers>(Tensors)>;
/// For each kernel, what checks its outputs against its inputs.
using References = std::map<std::string, void (*)(Tensors in, Tensors out)>;

inline int64_t whole(double value) { return static_cast<int64_t>(value); }

/// Holds the outputs of one of `library_trials` to values that the host computes from its inputs.
/// It serves the kernels that `kiln bench` has no reference for, and fails for any other.
void check_on_host(const Trial& trial, Tensors outputs);

/// The part of that for the fused operators and their backward kernels. False for any other kernel.
bool check_fused(const Trial& trial, Tensors outputs);
References attention_references();

/// Holds some elements of each gradient to central differences. The greatest is among them, since
/// a gradient may be sparse.
void check_gradients(const Forward& forward, std::vector<Data> in, const Data& grad,
                     Tensors gradients, double tolerance = 2e-3);

}  // namespace kiln::test
