#pragma once

#include "kiln/kiln.h"

// What many kernels share: how they treat types, and how they check arguments.
namespace kiln::kernels {

/// The type that arithmetic on `type` is done in: f32 for the narrow floats.
inline DType arithmetic_type(DType type) { return is_float(type) && type != f64 ? f32 : type; }
inline Value widen(const Operand& x) { return cast(x, arithmetic_type(x.dtype())); }

/// Approximate math where rounding the result to `type` hides the difference.
inline MathOptions math_for(DType type) { return size_of(type) < 4 ? fast : MathOptions{}; }

inline void require_float(const Tensor& x, Location where = Location::current()) {
  const DType type = x.dtype();
  require({type == f16 || type == bf16 || type == f32 || type == f64, where},
          "the tensor must be f16, bf16, f32 or f64");
}

inline void require_shape(const Tensor& x, const Values& shape, std::string_view message,
                          Location where = Location::current()) {
  require({x.rank() == std::ssize(shape), where}, message);
  for (int axis = 0; axis < x.rank() && x.rank() == std::ssize(shape); ++axis)
    require({x.dim(axis) == shape[axis], where}, message);
}

/// `axis`, counted from the start. As in PyTorch, a tensor with no axes takes 0 and -1.
inline int checked_axis(const Tensor& x, int axis, Location where = Location::current()) {
  const int rank = x.rank() > 0 ? x.rank() : 1;
  require({axis >= -rank && axis < rank, where}, "the axis is out of range");
  return axis < 0 ? axis + rank : axis;
}

}  // namespace kiln::kernels
