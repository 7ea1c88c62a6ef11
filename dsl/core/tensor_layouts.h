#pragma once

#include "tensor.h"

// CuTe's operations on tensors. Each does to the tensor's layout what the function of the same name
// does to a `Layout`, and the view keeps the tensor's edges.
namespace kiln {

/// The memory of another tensor, from `start`, under a new layout. In global memory each leaf's
/// extent is an edge. A layout that reaches past that tensor's memory is refused.
KILN_API Tensor make_tensor(const Pointer& start, const Layout& layout,
                            Location where = Location::current());
/// Column-major.
inline Tensor make_tensor(const Pointer& start, const IntTuple& shape,
                          Location where = Location::current()) {
  return make_tensor(start, Layout::column_major(shape), where);
}
inline Tensor make_tensor(const Pointer& start, std::initializer_list<IntTuple> shape,
                          Location where = Location::current()) {
  return make_tensor(start, IntTuple(shape), where);
}
inline Tensor make_tensor(const Pointer& start, const IntTuple& shape, const IntTuple& stride,
                          Location where = Location::current()) {
  return make_tensor(start, Layout(shape, stride, where), where);
}

/// Each thread's own registers, which start as zeros. Only constants can index them.
KILN_API Tensor make_tensor(DType type, const Layout& layout, Location where = Location::current());
inline Tensor make_tensor(DType type, const IntTuple& shape, Location where = Location::current()) {
  return make_tensor(type, Layout::column_major(shape), where);
}
inline Tensor make_tensor(DType type, std::initializer_list<IntTuple> shape,
                          Location where = Location::current()) {
  return make_tensor(type, IntTuple(shape), where);
}
/// Registers of the same shape, compact in the order of the tensor's strides.
KILN_API Tensor make_tensor_like(const Tensor& tensor, std::optional<DType> type = {},
                                 Location where = Location::current());
/// Likewise, but with mode 0 first, as instructions want it.
KILN_API Tensor make_fragment_like(const Tensor& tensor, std::optional<DType> type = {},
                                   Location where = Location::current());

/// A tensor whose elements are their own coordinates. Cut like another, it tells where that is.
KILN_API Tensor make_identity_tensor(const IntTuple& shape, Location where = Location::current());
/// The first element of such a tensor, with an integer for each mode of that shape.
KILN_API IntTuple coordinate(const Tensor& identity, Location where = Location::current());
/// Whether each integer of the coordinate is below the size of its mode of `shape`.
KILN_API Value elem_less(const IntTuple& coordinate, const IntTuple& shape,
                         Location where = Location::current());
inline Value elem_less(const Tensor& identity, const IntTuple& shape,
                       Location where = Location::current()) {
  return elem_less(coordinate(identity, where), shape, where);
}

KILN_API Tensor composition(const Tensor& tensor, const Tiler& tiler);
KILN_API Tensor logical_divide(const Tensor& tensor, const Tiler& tiler);
KILN_API Tensor zipped_divide(const Tensor& tensor, const Tiler& tiler);
KILN_API Tensor tiled_divide(const Tensor& tensor, const Tiler& tiler);
KILN_API Tensor flat_divide(const Tensor& tensor, const Tiler& tiler);
KILN_API Tensor coalesce(const Tensor& tensor, const IntTuple& profile = 1,
                         Location where = Location::current());
KILN_API Tensor group_modes(const Tensor& tensor, int begin, int end,
                            Location where = Location::current());
/// The same layout, from this coordinate on.
KILN_API Tensor domain_offset(const IntTuple& coordinate, const Tensor& tensor,
                              Location where = Location::current());

/// `projection` drops each mode of the tiler and of the coordinate for which it has `_`.
KILN_API Tensor local_tile(const Tensor& tensor, const Tiler& tiler, const IntTuple& coordinate,
                           const IntTuple& projection = {});
/// `projection` drops modes of `threads` likewise. Their sizes must divide constant extents.
KILN_API Tensor local_partition(const Tensor& tensor, const Layout& threads, const Operand& index,
                                const IntTuple& projection = {});

/// The same bytes as elements of another type. The mode of stride 1 shrinks or grows.
KILN_API Tensor recast(const Tensor& tensor, DType type, Location where = Location::current());

namespace by_argument {

KILN_API IntTuple shape_of(const Tensor& tensor);
inline Layout layout_of(const Tensor& tensor) { return tensor.layout(); }
/// An integer of an identity tensor's first element.
template <int mode>
Value get(const std::same_as<Tensor> auto& identity, Location where = Location::current()) {
  return coordinate(identity, where)[mode].value();
}

/// Each leaf as a mode of its own. The member of this name merges axes instead.
KILN_API Tensor flatten(const Tensor& tensor, Location where = Location::current());

/// These two are `store(tensor, value)`.
KILN_API void fill(const Tensor& tensor, const Operand& value);
inline void clear(const Tensor& tensor, Location where = Location::current()) {
  fill(tensor, Operand(0, where));
}

}  // namespace by_argument

}  // namespace kiln
