#pragma once

#include "core/tensor.h"

// Reverse-mode derivatives of functions of tiles. docs/gradients.md has the rules.
namespace kiln {

using TileFunction = std::function<Values(const Values&)>;

/// An input of the kernel that a function loads from, and where its gradient is added, atomically.
/// `gradient` has the whole input's shape and strides, and holds f32 or f64.
struct LoadedGradient {
  Tensor input, gradient;
};

struct Vjp {
  Values results;
  /// Takes a gradient for each result, which broadcasts to it or is undefined for zero. Gives one
  /// for each input, in f32 or f64; that of an integer is undefined.
  TileFunction pullback;
};

/// Calls `function`, in a launch, and derives the product of a vector with its Jacobian:
///
///   auto [y, pullback] = vjp([](const Values& x) { return Values{x[0] * tanh(x[1])}; }, {a, b});
///   Values gradients = pullback({dy});
///
/// Whatever else the function captures or loads is a constant, but for the tensors in `loaded`.
KILN_API Vjp vjp(const TileFunction& function, const Values& inputs,
                 const std::vector<LoadedGradient>& loaded = {},
                 Location where = Location::current());

/// The same value, as a constant.
KILN_API Value stop_gradient(const Operand& x);

/// Gives a gradient for each input, or an undefined value for zero. It runs after its caller has
/// returned, so it must capture by value.
using GradientRule =
    std::function<Values(const Value& gradient, const Values& inputs, const Value& result)>;
/// `function(inputs)`, whose gradient is `rule`'s. The function may then do anything.
KILN_API Value custom_gradient(const std::function<Value(const Values&)>& function,
                               const Values& inputs, const GradientRule& rule,
                               Location where = Location::current());

/// Whether the derivative of `function` changes with its input, as `tanh`'s does and a sum's does
/// not. It is asked outside launches, of one f32 tile, and the function may load.
KILN_API bool is_nonlinear(const std::function<Value(const Value&)>& function, const Shape& shape,
                           Location where = Location::current());

}  // namespace kiln
