#pragma once

#include <numbers>

#include "../dsl/kiln.h"

// Activations of f32 or f64 values, for row functions and epilogues.
namespace kiln::kernels {

/// Its gradient at zero is zero, where that of `maximum` is a half.
inline Value relu_of(const Value& x) { return where(x <= 0, 0, x); }

inline Value silu_of(const Value& x, MathOptions math = {}) { return x * sigmoid(x, math); }

/// GELU's form with tanh.
inline Value tanh_gelu_of(const Value& x, MathOptions math = {}) {
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
  constexpr double scale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * sigmoid(x * (scale + scale * 0.044715 * (x * x)), math);
}

}  // namespace kiln::kernels
