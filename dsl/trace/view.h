#pragma once

#include "compiler/analysis/access.h"
#include "dsl/schedule.h"
#include "dsl/trace/operands.h"

// What a `Tensor` is. A view becomes IR only where it is accessed.
namespace kiln::detail {

struct Space;

/// An axis of memory, and the part of it that a view sees.
struct Dimension {
  static constexpr int repeats = -1;

  Value extent;  ///< Of the view, whose element 0 is at `origin`.
  Value length, stride;
  /// Of a shared tensor, its axis; of a global one, a key that orders the axes. With `repeats`,
  /// this is no axis of memory at all.
  int axis = repeats;
  Value origin = 0, begin = 0, end;
  Value base = 0;  ///< The origin before tiling, which `coords` counts from.
  Value index;     ///< A tile that is added to `origin`.
  /// If set, `index` is that of `Patches`. Its `root_axis` is only an order, from the fastest.
  std::optional<ir::Sweep> sweep;
  /// If set, `stride` counts its elements and not those of memory.
  std::shared_ptr<const Space> space;

  static Dimension whole(const Value& length, const Value& stride, int axis);
  bool is_whole() const;
};

/// Several axes numbered as one, in row-major order, whatever their strides.
struct Space {
  std::vector<Dimension> parts;
  int depth = 0;  ///< Greater than that of any part's space.
};

struct TensorState {
  DType dtype = f32;
  Value address;  ///< In global memory.
  int resource = 0;
  Value allocation, peer;  ///< In shared memory.
  std::vector<Dimension> axes, fixed;
  bool aligned = false;
  std::optional<Barrier> stage;  ///< Of a producer's stage: the pipeline and slot that copies fill.

  bool is_global() const { return address.defined(); }
  bool is_indexed() const;
};

Tensor global_tensor(DType type, const Value& address, const Values& extents, const Values& strides,
                     int resource);
Tensor shared_tensor(const Shape& shape, DType type, std::string_view name,
                     ir::StorageAttr storage);
Tensor make_tensor(TensorState state);
/// The extents of a tile or window, which are constants.
Shape tile_shape(const Tensor& tensor, std::string_view what);

/// A view in terms of memory's own axes.
struct Resolved {
  struct Axis {
    Dimension dimension;
    int along = -1;  ///< The tile's axis that runs along it.
  };
  std::vector<Axis> axes;
  Value mask = true;  ///< Edges that are not those of an axis of memory.
};
/// `shape` is the tile's; if it is empty, the view's first element is meant.
Resolved resolve(const TensorState& state, const Shape& shape);
/// Whether each element along this axis is inside its edges.
Value is_inside(const Resolved::Axis& axis, const Shape& shape);

/// The operands of an access.
struct Selection {
  Shape shape;
  mlir::Value window, mask;
  llvm::SmallVector<mlir::Value> indices;
  llvm::SmallVector<int> index_axes;
};
Selection select(const Tensor& tensor, std::string_view what, const Value& mask = {},
                 bool check_bounds = true);

/// Bools are bytes in memory.
constexpr DType stored_type(DType type) { return type == boolean ? u8 : type; }

}  // namespace kiln::detail
