#pragma once

#include "compiler/analysis/integers.h"
#include "compiler/ir/builder.h"

namespace kiln::ir {

/// How a convolution's window moves along one axis of a tensor: its first element goes from `lower`
/// to before the axis's extent plus `upper`, by `step`. It covers `span` elements.
struct Sweep {
  static constexpr int fields = 5;
  int root_axis, lower, upper, step, span;
};

/// What a window refers to, and for a load, store or atomic, which of its elements.
struct Access {
  explicit Access(Value window);
  /// Of a load, store or atomic.
  static std::optional<Access> of(Operation* op);
  static Access source_of(CopyOp copy);

  int rank() const { return static_cast<int>(shape.size()); }
  int root_rank() const { return static_cast<int>(origin.size()); }
  /// The tile's axis that runs along `root_axis`, or -1.
  int axis_along(int root_axis) const;
  /// How many coordinates on `root_axis` the tile covers.
  int64_t extent_along(int root_axis) const;
  /// The index tile that is added on `root_axis`, or null.
  Value index_on(int root_axis) const;
  /// The window's, from the fastest.
  SmallVector<Sweep> sweeps() const;
  /// Whether every index tile, and the mask, is constant along `axis`.
  bool is_regular_along(int axis) const;
  /// Of a global tensor: the tile's axis whose elements are neighbours in memory, or -1.
  int contiguous_axis() const;
  /// Of a global tensor: a divisor, up to 16, of the address of each run along `axis`.
  int64_t run_alignment(int axis) const;
  /// A divisor of the distance from the origin to both edges, along `axis`; 0 if unchecked.
  int64_t edge_multiple(int axis) const;

  WindowOp window;
  GlobalOp global;  ///< One of these two is null.
  AllocOp alloc;
  Type element;
  int bytes = 0;  ///< Of an element.
  ArrayRef<int64_t> shape;
  ArrayRef<int> axes;
  SmallVector<Value> origin;
  SmallVector<Value> indices;
  ArrayRef<int> index_axes;
  Value mask;
  Value data;  ///< What a load, store or atomic moves.
  bool per_thread = false;
};

Value new_alloc(IrBuilder& at, StringRef name, ArrayRef<int64_t> shape, Type element);
/// A window on all of a new shared tensor.
Value new_shared(IrBuilder& at, StringRef name, ArrayRef<int64_t> shape, Type element);
/// A window with no edges.
Value new_window(IrBuilder& at, Value root, ValueRange origin, ArrayRef<int> axes,
                 ArrayRef<int64_t> shape);
/// The part of `window` that has this shape and starts `offset` from its origin.
Value sub_window(IrBuilder& at, Value window, ArrayRef<int64_t> offset, ArrayRef<int64_t> shape);
/// Number `index` of so many equal parts of `window` along `axis`.
Value share_of_window(IrBuilder& at, Value window, int axis, int64_t parts, Value index);
LoadOp load_window(IrBuilder& at, Value window, Attribute layout = {});
StoreOp store_window(IrBuilder& at, Value window, Value value);

}  // namespace kiln::ir
