#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/view.h"

namespace kiln {

using namespace detail;

namespace {

/// A copy of the tensor's state, for an operation that changes its axes.
TensorState edited(const Tensor& tensor, Location where, std::string_view what) {
  Trace::at(where);
  if (tensor.state().is_indexed()) reject("{} must come before `take` or `elements`", what);
  return tensor.state();
}

void move_origin(TensorState& state, Dimension& dimension, const Value& distance,
                 std::string_view what) {
  dimension.origin = dimension.origin + as_index(distance, what);
  state.aligned = false;
}

void fix_axis(TensorState& state, int axis) {
  state.fixed.push_back(state.axes[axis]);
  state.axes.erase(state.axes.begin() + axis);
}

Dimension new_axis(const TensorState& state, const Value& extent) {
  return state.is_global() ? Dimension::whole(extent, 0, 0) : Dimension{.extent = extent};
}

/// The axes as one, which the strides need not allow.
Dimension numbered(std::vector<Dimension> parts, const Value& extent) {
  Dimension merged = Dimension::whole(extent, 1, parts.front().axis);
  int depth = 0;
  for (const Dimension& part : parts)
    depth = std::max(depth, part.space ? part.space->depth + 1 : 0);
  merged.space = std::make_shared<const Space>(Space{std::move(parts), depth});
  return merged;
}

/// The stride of the axes taken as one, if for this call they have one.
std::optional<Value> merged_stride(llvm::ArrayRef<Dimension> parts, const Value& count) {
  if (llvm::any_of(parts, [](const Dimension& part) { return part.space || !part.is_whole(); }))
    return std::nullopt;
  // An axis of extent 1 may have any stride.
  Value stride = parts.front().stride;
  for (const Dimension& part : parts.drop_front())
    stride = where(part.extent == 1, stride, part.stride);
  const auto is_spaced_by = [&](Value expected) {
    Value even = true;
    for (const Dimension& part : llvm::reverse(parts)) {
      even = even && (part.extent == 1 || part.stride == expected);
      expected = expected * part.extent;
    }
    return tracing().call.holds(even || count == 0);
  };
  const bool has_unit =
      llvm::any_of(parts, [](const Dimension& part) { return constant_of(part.stride) == 1; });
  if (has_unit && is_spaced_by(1)) return 1;
  return is_spaced_by(stride) ? std::optional(stride) : std::nullopt;
}

}  // namespace

Tensor& Tensor::operator=(const Tensor& other) & {
  if (this == &other) return *this;
  if (conditional_region() > declared_in_)
    reject(
        "a Tensor from outside this `range` or `when` is assigned inside it\n"
        "  keep the view's place in a Var, and make the view where it is used");
  state_ = other.state_;
  return *this;
}

const TensorState& Tensor::state() const {
  if (!state_) reject("this uses a Tensor that was never given a value");
  return *state_;
}

DType Tensor::dtype() const { return state().dtype; }
int Tensor::rank() const { return static_cast<int>(state().axes.size()); }

Value Tensor::dim(int axis, Location where) const {
  Trace::at(where);
  return state().axes[checked_axis(axis, rank(), to_string(*this))].extent;
}

Values Tensor::shape() const {
  Values extents;
  for (const Dimension& axis : state().axes) extents.push_back(axis.extent);
  return extents;
}

Value Tensor::numel() const {
  Value count = 1;
  for (const Dimension& axis : state().axes) count = count * axis.extent;
  return count;
}

Value Tensor::stride(int axis, Location where) const {
  Trace::at(where);
  if (!has_stride(axis)) reject("axis {} of {} has no one stride", axis, to_string(*this));
  return state().axes[checked_axis(axis, rank(), "stride")].stride;
}

bool Tensor::has_stride(int axis) const {
  const Dimension& dimension = state().axes[checked_axis(axis, rank(), "stride")];
  return dimension.stride.defined() && !dimension.space;
}

bool Tensor::is_contiguous(int axis) const {
  const Dimension& dimension = state().axes[checked_axis(axis, rank(), "is_contiguous")];
  return dimension.stride.defined() && !dimension.space && constant_of(dimension.stride) == 1;
}

Tensor Tensor::tile(const Shape& shape, const Values& index, Location where) const {
  Trace::at(where);
  Values origin = index;
  for (auto [start, extent] : llvm::zip(llvm::reverse(origin), llvm::reverse(shape)))
    start = as_index(start, "tile") * extent;
  return window(shape, origin, where);
}

Tensor Tensor::window(const Shape& shape, const Values& origin, Location where) const {
  TensorState view = edited(*this, where, "tiling");
  if (std::ssize(origin) != rank() || shape.size() > origin.size())
    reject("a tile of {} needs {} indices and at most as many extents, not {} and {}",
           to_string(*this), rank(), origin.size(), shape.size());
  for (auto [axis, start] : llvm::zip(view.axes, origin))
    move_origin(view, axis, start, "a tile's place");
  while (view.axes.size() > shape.size()) fix_axis(view, 0);
  for (auto [axis, extent] : llvm::zip(view.axes, shape)) {
    if (extent < 1) reject("a tile's extents must be positive, not [{}]", fmt::join(shape, ","));
    const std::optional<int64_t> first = constant_of(axis.origin);
    if (!view.is_global() && axis.axis != Dimension::repeats &&
        (first.value_or(0) < 0 || first.value_or(0) + extent > *constant_of(axis.length)))
      reject("this tile of [{}] reaches outside {}", fmt::join(shape, ","), to_string(*this));
    axis.extent = extent;
  }
  return make_tensor(view);
}

Tensor Tensor::slice(int axis, const Operand& begin, const Operand& count) const {
  TensorState view = edited(*this, begin.where, "slice");
  Dimension& part = view.axes[checked_axis(axis, rank(), "slice")];
  const Value first = as_index(begin, "slice"), extent = as_index(count, "slice");
  // What the host can place becomes a tensor of its own, which TMA can have a map of.
  if (view.is_global() && !part.space && part.is_whole() &&
      tracing().call.holds(first >= 0 && extent >= 0 && extent <= part.length - first)) {
    view.address = view.address + cast(first, i64) * part.stride * size_of(view.dtype);
    view.aligned = false;
    part = Dimension::whole(extent, part.stride, part.axis);
    return make_tensor(view);
  }
  move_origin(view, part, first, "slice");
  part.extent = extent;
  part.base = part.origin;
  if (view.is_global()) {
    part.begin = maximum(part.begin, part.origin);
    // In this order, a count that stands for "all the rest" cannot overflow.
    part.end = maximum(part.origin + minimum(part.end - part.origin, extent), part.begin);
  }
  return make_tensor(view);
}

Tensor Tensor::select(int axis, const Operand& index) const {
  TensorState view = edited(*this, index.where, "select");
  axis = checked_axis(axis, rank(), to_string(*this));
  move_origin(view, view.axes[axis], index, "an index");
  fix_axis(view, axis);
  return make_tensor(view);
}

Tensor Tensor::take(int axis, const Operand& indices) const {
  Trace::at(indices.where);
  TensorState view = state();
  axis = checked_axis(axis, rank(), "take");
  if (indices.rank() != 1) reject("take needs a tile of one axis, not {}", to_string(indices));
  if (view.is_indexed() && view.axes[axis].axis == Dimension::repeats)
    reject("take: axis {} is indexed already", axis);
  Shape line(rank(), 1);
  line[axis] = indices.dim(0);
  view.fixed.push_back(std::exchange(view.axes[axis], Dimension{.extent = indices.dim(0)}));
  view.fixed.back().index = reshape(as_indices(indices, "take"), line);
  return make_tensor(view);
}

Tensor elements(const Tensor& tensor, const Values& indices, Location where) {
  TensorState view = edited(tensor, where, "indexing");
  if (std::ssize(indices) != tensor.rank())
    reject("{} needs {} indices, not {}", to_string(tensor), tensor.rank(), indices.size());
  const Shape shape = common_shape(indices, "the indices");
  for (const Value& index : indices) {
    if (index.rank() == 0)
      move_origin(view, view.axes.front(), index, "an index");
    else
      view.axes.front().index = as_indices(index, "an index");
    fix_axis(view, 0);
  }
  for (const int64_t extent : shape) view.axes.push_back({.extent = extent});
  return make_tensor(view);
}

Tensor Tensor::permute(const std::vector<int>& order, Location where) const {
  TensorState view = edited(*this, where, "permute");
  std::vector<int> axes;
  for (const int axis : order) axes.push_back(checked_axis(axis, rank(), "permute"));
  if (!std::ranges::is_permutation(axes, llvm::to_vector(llvm::seq(rank()))))
    reject("permute: the order must name each axis of {} once", to_string(*this));
  for (auto [to, from] : llvm::zip(view.axes, axes)) to = state().axes[from];
  return make_tensor(view);
}

Tensor Tensor::transpose(Location where) const {
  TensorState view = edited(*this, where, "transpose");
  if (rank() < 2) reject("transpose needs two axes, and got {}", to_string(*this));
  std::swap(view.axes.rbegin()[0], view.axes.rbegin()[1]);
  return make_tensor(view);
}

Tensor Tensor::expand_dims(int axis, Location where) const {
  TensorState view = edited(*this, where, "expand_dims");
  view.axes.insert(view.axes.begin() + checked_axis(axis, rank() + 1, "expand_dims"),
                   new_axis(view, 1));
  return make_tensor(view);
}

Tensor Tensor::broadcast_to(const Values& shape, Location where) const {
  TensorState view = edited(*this, where, "broadcast_to");
  if (std::ssize(shape) < rank())
    reject("{} does not broadcast to {} axes", to_string(*this), shape.size());
  while (view.axes.size() < shape.size()) view.axes.insert(view.axes.begin(), new_axis(view, 1));
  for (auto [axis, wanted] : llvm::zip(view.axes, shape)) {
    const Value extent = as_index(wanted, "broadcast_to"), same = axis.extent == extent;
    if (is_same(axis.extent, extent)) continue;
    const bool plain = view.is_global() && axis.is_whole() && !axis.space;
    if (plain && constant_of(axis.stride) != 1) {
      axis = Dimension::whole(
          extent, constant_of(axis.stride) == 0 ? 0 : kiln::where(same, axis.stride, 0), axis.axis);
    } else if (!choose(same)) {
      if (!plain) view.fixed.push_back(axis);
      axis = new_axis(view, extent);
    }
  }
  return make_tensor(view);
}

Tensor Tensor::flatten(int first, int last, Location where) const {
  Trace::at(where);
  first = checked_axis(first, std::max(rank(), 1), "flatten");
  last = checked_axis(last, std::max(rank(), 1), "flatten");
  if (last < first) reject("flatten: axis {} comes after axis {}", first, last);
  return merge_axes(first, std::min(rank(), last - first + 1));
}

Tensor Tensor::merge_axes(int first, int merged_count, Location where) const {
  TensorState view = edited(*this, where, "merging axes");
  if (first < 0 || merged_count < 0 || merged_count > rank() - first)
    reject("{} has no {} axes from axis {} on", to_string(*this), merged_count, first);
  if (merged_count == 1) return *this;
  if (!view.is_global() && merged_count > 0) reject("the axes of a shared tensor cannot be merged");
  std::vector<Dimension> parts(view.axes.begin() + first, view.axes.begin() + first + merged_count);
  view.axes.erase(view.axes.begin() + first, view.axes.begin() + first + merged_count);
  llvm::erase_if(parts, [](const Dimension& part) {
    return part.length.defined() && part.is_whole() && constant_of(part.length) == 1;
  });

  Value count = 1;
  for (const Dimension& part : parts) count = count * part.extent;
  Dimension merged = parts.empty() ? new_axis(view, 1) : parts.front();
  if (parts.size() > 1) {
    tracing().call.note_extent(count);
    const std::optional<Value> stride = merged_stride(parts, count);
    merged = stride ? Dimension::whole(count, *stride, parts.back().axis) : numbered(parts, count);
  }
  view.axes.insert(view.axes.begin() + first, merged);
  return make_tensor(view);
}

Tensor Tensor::unflatten(int axis, const Values& extents, Location where) const {
  TensorState view = edited(*this, where, "unflatten");
  axis = checked_axis(axis, rank(), "unflatten");
  if (!view.is_global()) reject("unflatten: a shared tensor keeps its axes");
  if (extents.empty()) reject("unflatten needs extents");
  Dimension whole = view.axes[axis];
  if (!whole.is_whole()) whole = numbered({whole}, whole.extent);
  view.axes.erase(view.axes.begin() + axis);
  Value count = 1;
  for (const Value& extent : llvm::reverse(extents)) {
    Dimension part =
        Dimension::whole(as_index(extent, "unflatten"), whole.stride * count, whole.axis);
    part.space = whole.space;
    view.axes.insert(view.axes.begin() + axis, part);
    count = count * extent;
  }
  if (tracing().call.can_decide(count == whole.extent))
    require(count == whole.extent, "unflatten: the extents' product is not the axis's extent");
  return make_tensor(view);
}

Tensor Tensor::view(DType type, Location where) const {
  if (size_of(type) != size_of(dtype()))
    refuse_at(where, "view: {} and {} differ in size", name_of(dtype()), name_of(type));
  TensorState view = state();
  view.dtype = type;
  return make_tensor(view);
}

Tensor Tensor::in_block(const Operand& rank) const {
  Trace::in_launch(rank.where, "in_block");
  if (state().is_global()) reject("in_block needs a shared tensor, not {}", to_string(*this));
  const Value block = as_index(rank, "in_block");
  if (const int64_t known = constant_of(block).value_or(0); known < 0 || known >= cluster_size())
    reject("in_block: a cluster of {} has no block {}", cluster_size(), known);
  TensorState view = state();
  if (cluster_size() > 1) view.peer = cast(block, i32);
  return make_tensor(view);
}

Value Tensor::misalignment(Location where) const {
  const TensorState view = edited(*this, where, "misalignment");
  if (!view.is_global()) reject("misalignment needs a global tensor, not {}", to_string(*this));
  const int size = size_of(dtype()), run = 16 / size;
  const auto is_multiple = [](const Value& value, int64_t divisor) {
    return ir::is_multiple_of(tracing().get(value), divisor);
  };
  Value offset = is_multiple(view.address, 16) ? Value(0) : cast(view.address & 15, i32) / size;
  for (const auto& [axis, along] : resolve(view, {}).axes)
    if (!is_multiple(axis.stride, run) && !is_multiple(axis.origin, run))
      offset = offset + cast((axis.origin & (run - 1)) * (axis.stride & (run - 1)), i32);
  return offset & (run - 1);
}

Tensor Tensor::assume_aligned() const {
  TensorState view = state();
  view.aligned = true;
  return make_tensor(view);
}

Values broadcast_shapes(const Values& a, const Values& b, Location where) {
  Trace::at(where);
  Values shape = a.size() < b.size() ? b : a;
  for (auto [common, x, y] : llvm::zip(llvm::reverse(shape), llvm::reverse(a), llvm::reverse(b))) {
    require(x == y || x == 1 || y == 1, "the shapes do not broadcast together");
    common = is_same(x, y) || constant_of(y) == 1 ? x : kiln::where(x == 1, y, x);
  }
  return shape;
}

}  // namespace kiln
