#pragma once

#include "value.h"

// Making tiles and changing their shapes. A negative axis counts from the end.
namespace kiln {

KILN_API Value full(const Shape& shape, const Operand& value, DType type);
KILN_API Value zeros(const Shape& shape, DType type, Location where = Location::current());
KILN_API Value ones(const Shape& shape, DType type, Location where = Location::current());
KILN_API Value zeros_like(const Operand& x);
/// The i32 tile 0, 1, ..., count - 1.
KILN_API Value arange(int64_t count, Location where = Location::current());
/// An i32 tile that holds each element's index on `axis`. Its other extents are 1.
KILN_API Value iota(const Shape& shape, int axis, Location where = Location::current());
/// A tile of the given scalars, in row-major order.
KILN_API Value tile_of(const Shape& shape, const Values& elements, DType type,
                       Location where = Location::current());

/// Row-major, as in NumPy. One extent may be -1. The shape `{}` gives a scalar.
KILN_API Value reshape(const Operand& x, const Shape& shape);
KILN_API Value expand_dims(const Operand& x, int axis);
KILN_API Value squeeze(const Operand& x, int axis);
KILN_API Value broadcast_to(const Operand& x, const Shape& shape);
/// Axis i of the result is axis `order[i]` of `x`.
KILN_API Value permute(const Operand& x, const std::vector<int>& order);
/// Swaps the last two axes.
KILN_API Value transpose(const Operand& x);
KILN_API Value concatenate(const Values& tiles, int axis, Location where = Location::current());
/// Joins tiles along a new axis.
KILN_API Value stack(const Values& tiles, int axis, Location where = Location::current());
/// `count` elements of `axis`, from `begin`, which may be a run-time scalar.
KILN_API Value slice(const Operand& x, int axis, const Operand& begin, int64_t count);
/// `x` with the elements of `axis` from `begin` on replaced by `part`.
KILN_API Value insert(const Operand& x, int axis, const Operand& begin, const Operand& part);
/// `count` equal parts of `axis`.
KILN_API Values split(const Operand& x, int axis, int64_t count);
KILN_API Value flip(const Operand& x, int axis);
/// As NumPy's. An index out of range gives 0.
KILN_API Value take_along_axis(const Operand& x, const Operand& indices, int axis);

KILN_RUN_TIME_EXTENT(Value full(const Values&, const Operand&, DType));
KILN_RUN_TIME_EXTENT(Value zeros(const Values&, DType));
KILN_RUN_TIME_EXTENT(Value ones(const Values&, DType));
KILN_RUN_TIME_EXTENT(Value arange(const Value&));
KILN_RUN_TIME_EXTENT(Value iota(const Values&, int));
KILN_RUN_TIME_EXTENT(Value reshape(const Operand&, const Values&));
KILN_RUN_TIME_EXTENT(Value broadcast_to(const Operand&, const Values&));
KILN_RUN_TIME_EXTENT(Value slice(const Operand&, int, const Operand&, const Value&));

}  // namespace kiln
