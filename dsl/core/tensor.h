#pragma once

#include <memory>

#include "../../compiler/layout/modes.h"
#include "value.h"

namespace kiln {

namespace detail {
struct TensorState;

/// The first index of a tensor, which also knows the author's line.
struct Coordinate : IntTuple {
  template <std::convertible_to<IntTuple> T>
  Coordinate(const T& index, Location at = Location::current()) : IntTuple(index), where(at) {}
  Coordinate(std::initializer_list<IntTuple> modes, Location at = Location::current())
      : IntTuple(modes), where(at) {}

  Location where;
};
}  // namespace detail

struct Pointer;

/// A pointer and a layout: a view of global, shared, register or tensor memory. Making a view costs
/// nothing, and every view keeps the bounds of the tensor that it came from. Its axes are the modes
/// of its layout, and a negative one counts from the end. tensor_layouts.h has CuTe's operations.
class KILN_API Tensor : public by_argument::Found {
 public:
  Tensor() = default;
  explicit Tensor(std::shared_ptr<const detail::TensorState> state) : state_(std::move(state)) {}
  Tensor(const Tensor& other) : state_(other.state_) {}
  /// Makes this variable name another view; it writes no memory. An error inside a `range` or
  /// `when` that the variable was declared outside of.
  Tensor& operator=(const Tensor& other) &;
  ~Tensor() = default;

  KILN_MISTAKE(
      "assigning to a view writes no memory; use store(view, load(other)) or store(view, value)",
      void operator=(detail::Anything) const);
  KILN_MISTAKE("a view cannot be added to; use store(view, load(view) + value), or atomic_add",
               void operator+=(detail::Anything) const);

  DType dtype() const;
  int rank() const;
  Value dim(int axis, Location where = Location::current()) const;
  Values shape() const;
  Value numel() const;
  /// Of a global tensor, in elements.
  Value stride(int axis, Location where = Location::current()) const;
  /// False for merged axes whose elements are not evenly spaced.
  bool has_stride(int axis) const;
  /// Whether `axis` is known to have stride 1.
  bool is_contiguous(int axis) const;

  /// From coordinates to offsets in elements. Where those are not settled, as in shared memory that
  /// the compiler lays out, it gives positions on the axes of the memory.
  Layout layout(Location where = Location::current()) const;
  Pointer data() const;
  /// Fixes the integers of a coordinate, and keeps a mode for each `_`: `tiles(_, _, k)`.
  Tensor operator()(const detail::Coordinate& coordinate) const;
  Tensor operator()(const detail::Coordinate& first, const IntTuple& second,
                    const auto&... rest) const {
    return (*this)(detail::Coordinate({first, second, rest...}, first.where));
  }

  /// Tile number `index` of a grid of tiles. Leading indices that `shape` has no extent for each
  /// pick one element of their axis: `q.tile({64, 128}, {batch, head, i, 0})`.
  Tensor tile(const Shape& shape, const Values& index, Location where = Location::current()) const;
  /// Like `tile`, but from any element. It may reach past the edges on either side.
  Tensor window(const Shape& shape, const Values& origin,
                Location where = Location::current()) const;
  KILN_RUN_TIME_EXTENT(Tensor tile(const Values&, const Values&) const);
  KILN_RUN_TIME_EXTENT(Tensor window(const Values&, const Values&) const);
  /// `count` elements of `axis`. Its ends become edges; they may be values loaded on the device.
  Tensor slice(int axis, const Operand& begin, const Operand& count) const;
  /// Drops `axis`, at `index`.
  Tensor select(int axis, const Operand& index) const;
  Tensor operator[](const Operand& index) const { return select(0, index); }
  /// Element i of `axis` is the old element `indices[i]`, for a one-dimensional tile of integers.
  /// Apply it to a tile or window: `table.tile({1, 256}, {0, j}).take(0, ids)`.
  Tensor take(int axis, const Operand& indices) const;
  /// The same with a tile of one length for each axis from `first` on. Those axes become one.
  Tensor take(int first, const Values& indices, Location where = Location::current()) const;

  Tensor permute(const std::vector<int>& order, Location where = Location::current()) const;
  /// Swaps the last two axes.
  Tensor transpose(Location where = Location::current()) const;
  Tensor expand_dims(int axis, Location where = Location::current()) const;
  /// As in NumPy; each extent must equal the new one or be 1, which the caller has to `require`.
  Tensor broadcast_to(const Values& shape, Location where = Location::current()) const;
  /// Makes one axis of the `merged_count` from `first` on; of none, one of extent 1. It is always
  /// right, and fast where the strides allow it.
  Tensor merge_axes(int first, int merged_count, Location where = Location::current()) const;
  /// Likewise for the axes from `first` to `last`, as in PyTorch.
  Tensor flatten(int first = 0, int last = -1, Location where = Location::current()) const;
  /// Splits `axis` into several, whose product is its extent.
  Tensor unflatten(int axis, const Values& extents, Location where = Location::current()) const;
  /// The same memory as elements of another type of the same size.
  Tensor view(DType type, Location where = Location::current()) const;
  /// This shared tensor in block `rank` of the cluster. The author synchronises.
  Tensor in_block(const Operand& rank) const;

  /// How many elements past a 16-byte boundary the first element is.
  Value misalignment(Location where = Location::current()) const;
  /// Promises that each run of this window along the axis of stride 1 starts on a 16-byte boundary.
  Tensor assume_aligned() const;

  /// False for a default-constructed tensor.
  bool defined() const { return state_ != nullptr; }
  const detail::TensorState& state() const;

 private:
  std::shared_ptr<const detail::TensorState> state_;
  int declared_in_ = detail::conditional_region();
};

/// Where a tensor's first element is, for `make_tensor`.
struct Pointer {
  Pointer operator+(const Int& elements) const { return {tensor, offset + elements}; }

  Tensor tensor;
  Int offset;
};

/// The shape that two shapes broadcast to. A call whose shapes do not is refused.
KILN_API Values broadcast_shapes(const Values& a, const Values& b,
                                 Location where = Location::current());

}  // namespace kiln
