#pragma once

#include "compiler/analysis/access.h"
#include "compiler/layout/algebra.h"
#include "dsl/schedule.h"
#include "dsl/trace/operands.h"

// What a `Tensor` is: memory that has axes, and a layout from the tensor's coordinates to positions
// on those axes. Tile (1, 2) of a matrix, in tiles of 64 by 32, is
//
//   (64,32):(1@0,1@1), with the axes' origins at 64 and 64
//
// Edges belong to the axes, so every operation on the layout keeps them. Where the algebra has no
// answer, a new axis numbers the elements of the old layout, and is taken apart again by division.
// A view becomes IR only where it is accessed.
namespace kiln {
struct TensorMemory;
}

namespace kiln::detail {

class Registers;

struct Axis {
  static constexpr int not_memory = -1;

  Value length, stride;  ///< Only global memory has a stride.
  /// Of a shared tensor, its axis; of a global one, a key that orders the axes.
  int order = not_memory;
  Value origin = 0, begin = 0, end;  ///< Without an end there are no edges.
  Value base = 0;                    ///< The origin before tiling, which `coords` counts from.
  Value own = 0;                     ///< What this thread's share of a partition adds to `origin`.
  Value index;                       ///< A tile that is added to `origin`.
  /// If set, `index` is that of `Patches`. Its `root_axis` is only an order, from the fastest.
  std::optional<ir::Sweep> sweep;
  /// Outside global memory, the offset of each position.
  std::optional<Layout> storage;
  /// If set, a position on this axis is a coordinate of this layout, whose axes come earlier.
  std::optional<Layout> inner;
  bool ends_with_inner = false;  ///< Past this axis's length, `inner` is past an edge too.

  static Axis whole(const Value& length, const Value& stride, int order);
  /// Whether a mode of this extent sees all of the axis.
  bool is_whole(const Value& extent) const;
};

/// The same view as CuTe has it: element c is `layout(c)` elements past the sum of the other three.
struct Offsets {
  Layout layout;
  int64_t constant = 0;
  Int start;
  Int periods;  ///< A multiple of the swizzle's period, so it can be added after the swizzle.

  void add(const Int& term, const Swizzle& swizzle);
  Int first() const { return start + periods + constant; }
};

/// How a thread's view was cut from a tensor that the role shares. The strides of `threads` and
/// `values` run along the modes of `parent`, which is that tensor's layout.
struct Partition {
  Layout parent, threads, values;
  int tiled_modes = 0;
};

enum class Memory : uint8_t { global, shared, registers, tensor_memory, none };

struct TensorState {
  DType dtype = f32;
  Memory memory = Memory::global;
  Value address;  ///< In global memory.
  int resource = 0;
  Value allocation, peer;  ///< In shared memory.
  std::shared_ptr<Registers> registers;
  std::shared_ptr<const TensorMemory> matrix;
  Swizzle swizzle;

  std::vector<Axis> axes;
  Layout layout = Layout::of({});
  /// Follows from the two above. It is kept through the algebra, whose results CuTe spells from it.
  std::optional<Offsets> offsets;
  std::optional<Partition> partition;

  bool aligned = false;
  bool per_thread = false;       ///< Each thread sees other elements.
  bool overhangs = false;        ///< A divide has rounded up, so shared memory's edges count too.
  bool storage_is_open = false;  ///< The compiler lays it out, unless its address is taken.
  bool by_address = false;       ///< Its axes are not those of its shared allocation.
  std::optional<Barrier> stage;  ///< Of a producer's stage: the pipeline and slot that copies fill.

  bool is_global() const { return memory == Memory::global; }
  bool is_shared() const { return memory == Memory::shared; }
  bool is_indexed() const;
  Value extent(int mode) const;
  /// Adds an axis, and gives a mode of `extent` that runs along it.
  Layout add_axis(const Axis& axis, const Value& extent);
  /// The axis that `mode` alone runs along, in steps of 1; -1 if there is none.
  int sole_axis(int mode) const;
  /// Likewise, but it makes one if it must.
  int own_axis(int mode);
  void replace_modes(int first, int count, const std::vector<Layout>& modes);
  /// Whether its modes are axes of memory itself, as TMA and tensor cores need.
  bool is_box() const;
};

/// `extent:1@axis`. Unlike a layout's, a tensor's constant extent may be 0.
Layout mode_along(int axis, const Value& extent);

Tensor global_tensor(DType type, const Value& address, const Values& extents, const Values& strides,
                     int resource);
Tensor shared_tensor(const Shape& shape, DType type, std::string_view name,
                     ir::StorageAttr storage);
/// The hardware's swizzle of 32, 64 or 128 bytes, on offsets in elements.
Swizzle hardware_swizzle(int bytes, DType type);
Tensor make_view(TensorState state);
/// Without the layout, for messages: "global f32[?,64]".
std::string describe(const Tensor& tensor);
/// The extents of a tile or window, which are constants.
Shape tile_shape(const Tensor& tensor, std::string_view what);

/// A view in terms of memory's own axes.
struct Resolved {
  struct Placed : Axis {
    int along = -1;  ///< The tile's axis that runs along it.
  };
  std::vector<Placed> axes;
  Value mask = true;  ///< Edges that are not those of an axis of memory.
};
/// `shape` is the tile's; if it is empty, the view's first element is meant.
Resolved resolve(TensorState state, const Shape& shape);
/// Whether each element along this axis is inside its edges.
Value is_inside(const Resolved::Placed& axis, const Shape& shape);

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
