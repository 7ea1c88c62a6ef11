#pragma once

#include "dsl/trace/operands.h"

// The derivative of each operation, for `vjp`.
namespace kiln::detail {

/// The gradient of a value, which all members broadcast to.
///
/// `where(x > 0, log(x), 0)` must have the gradient 0 at x = 0, and not 0 / 0. So `where` zeroes
/// nothing itself. It adds a condition, which goes along with the gradient as far as it can.
struct Cotangent {
  Value value;        ///< Undefined for zero.
  Values conditions;  ///< Where one is false, the gradient is zero.
  /// A constant factor that `value` still lacks. It waits for others, which may cancel it.
  double scale = 1;

  Cotangent scaled() const;
  Value masked() const;
  /// The same, where `condition` holds too.
  Cotangent only(const Value& condition) const;
  /// Summed over the axes that broadcasting from `to` to `from` stretched.
  Cotangent summed(const Shape& from, const Shape& to) const;
};
Cotangent operator+(const Cotangent& a, const Cotangent& b);

/// The gradient of each of `op`'s operands, from that of its only result. It refuses an operation
/// that has no derivative.
std::vector<Cotangent> pull_back(mlir::Operation* op, const Cotangent& gradient);
[[noreturn]] void refuse_derivative(mlir::Operation* op);

using Slope = std::function<Value(const Value& gradient, const Value& x, const Value& y)>;
/// `custom_gradient` for the language's own functions, whose results each depend on the elements
/// that they broadcast to. A gradient's conditions can therefore pass through.
Value with_slope(const std::function<Value(const Value&)>& function, const Operand& x,
                 const Slope& slope);

/// The one operation that a reduction or scan of one tile combines with, or null.
mlir::Operation* plain_combiner(mlir::Operation* op);
/// A value of the IR as one of the language's. Integers are taken as signed.
Value wrapped(mlir::Value value);
/// Traces `body` in a launch that is no part of the program, to be looked at.
mlir::OwningOpRef<ir::LaunchOp> rehearse(const std::function<void()>& body, Location where);
/// In such a launch, a value of which nothing is known.
Value placeholder(DType type, const Shape& shape);

}  // namespace kiln::detail
