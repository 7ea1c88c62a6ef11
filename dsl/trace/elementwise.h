#pragma once

#include "compiler/ir/math.h"
#include "dsl/core/math.h"
#include "dsl/trace/operands.h"

namespace kiln::detail {

namespace math = mlir::math;

/// An operation of `arith` or `math`, on operands of one type. It is not folded, since MLIR would
/// round its own way. Of two results, it gives the last.
template <class Op>
Value elementwise(DType result, const Values& operands, std::optional<Rounding> rounding = {},
                  bool flush_to_zero = false) {
  Trace& trace = tracing();
  constexpr std::string_view what = "an elementwise operation";
  const mlir::Type type = trace.type_of(result, common_shape(operands, what));
  const auto inputs = unified(operands, operands.front().dtype(), what);
  mlir::OperationState state(trace.location, Op::getOperationName(), inputs, type);
  if constexpr (Op::template hasTrait<mlir::OpTrait::NResults<2>::Impl>()) state.addTypes(type);
  if (rounding)
    state.addAttribute(ir::rounding_attribute,
                       trace.builder.getStringAttr(rounding == Rounding::approximate ? "approximate"
                                                   : rounding == Rounding::zero      ? "zero"
                                                   : rounding == Rounding::down      ? "down"
                                                   : rounding == Rounding::up        ? "up"
                                                                                     : "nearest"));
  if (flush_to_zero) state.addAttribute(ir::flush_attribute, trace.builder.getUnitAttr());
  return trace.wrap(trace.builder.create(state)->getResults().back(), result);
}

}  // namespace kiln::detail
