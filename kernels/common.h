#pragma once

#include "../dsl/kiln.h"

// What many kernels share: how they treat types, and how they check arguments.
namespace kiln::kernels {

/// The type that arithmetic on `type` is done in: f32 for the narrow floats.
inline DType arithmetic_type(DType type) { return is_float(type) && type != f64 ? f32 : type; }
inline Value widen(const Operand& x) { return cast(x, arithmetic_type(x.dtype())); }

/// PyTorch's rule: floats over integers over bools, then the type that holds both. A tensor with
/// no axes counts only if it is of a higher kind.
inline DType result_type(const Tensor& x, const Tensor& y) {
  const DType a = x.dtype(), b = y.dtype();
  const auto kind = [](DType type) { return is_float(type) ? 2 : is_integer(type); };
  if (kind(a) != kind(b)) return kind(a) > kind(b) ? a : b;
  if ((x.rank() == 0) != (y.rank() == 0)) return x.rank() == 0 ? b : a;
  if (a == b) return a;
  const DType wider = size_of(a) > size_of(b) ? a : b;
  if (is_float(a)) return size_of(a) == size_of(b) ? f32 : wider;
  if (is_signed(a) == is_signed(b) || (is_signed(wider) && size_of(a) != size_of(b))) return wider;
  return size_of(wider) == 1 ? i16 : size_of(wider) == 2 ? i32 : i64;
}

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

/// In a launch, whose blocks share the work: stops unless `offsets` never fall and stay within 0 to
/// `total`. A kernel that uses wgmma leaves this to another launch, as a check would slow it down.
inline void check_offsets(const Tensor& offsets, const std::string& name, const Value& total,
                          Location where = Location::current()) {
  constexpr int64_t width = 256;
  for (Value i : range(block(), cdiv(offsets.dim(0), width), block_count())) {
    const Tensor own = offsets.tile({width}, {i});
    const Value offset = cast(load(own), i64);
    const Value before = maximum(cast(load(offsets.window({width}, {i * width - 1})), i64), 0);
    check({!valid(own) || ((offset >= before || before > total) && offset <= total), where},
          name + "[{}] is {}, but must be from {} to {}", {coords(own, 0), offset, before, total});
  }
}

/// `axis`, counted from the start. As in PyTorch, a tensor with no axes takes 0 and -1.
inline int checked_axis(const Tensor& x, int axis, Location where = Location::current()) {
  const int rank = x.rank() > 0 ? x.rank() : 1;
  require({axis >= -rank && axis < rank, where}, "the axis is out of range");
  return axis < 0 ? axis + rank : axis;
}

}  // namespace kiln::kernels
