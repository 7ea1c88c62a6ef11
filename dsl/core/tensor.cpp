// Views by axis, as in NumPy. Each replaces modes of the layout, or moves an origin.

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/integer.h"
#include "dsl/trace/view.h"

namespace kiln {

using namespace detail;

namespace {

/// A copy of the tensor's state, for an operation that changes its modes.
TensorState edited(const Tensor& tensor, Location where, std::string_view what) {
  Trace::at(where);
  if (tensor.state().is_indexed()) reject("{} must come before `take` or `elements`", what);
  TensorState view = tensor.state();
  view.offsets.reset();
  view.partition.reset();
  return view;
}

/// Moves the start of a mode, and gives its stride. That works on any mode of one leaf, and
/// leaves the others alone that share its axis.
Int move_origin(TensorState& view, int mode, const Value& distance, std::string_view what) {
  const IntTuple& given = view.layout.stride()[mode];
  const Int stride =
      given.is_tuple() || given.value().is(0) ? Int(1).along(view.own_axis(mode)) : given.value();
  Value& origin = view.axes[stride.axis()].origin;
  const Value steps = as_index(distance, what);
  origin = origin + (stride.is(1) ? steps : steps * stride);
  view.aligned = false;
  return stride;
}

/// A mode whose elements are all the same one.
Layout repeating(const Value& extent) { return {mode_along(0, extent).shape(), 0}; }

Layout new_mode(TensorState& view, const Value& extent) {
  return view.is_global() ? view.add_axis(Axis::whole(extent, 0, 0), extent) : repeating(extent);
}

/// A mode that has an axis to itself.
struct Part {
  int axis;
  Value extent;
};

/// The stride of the parts taken as one, if for this call they have one.
std::optional<Value> merged_stride(const TensorState& view, llvm::ArrayRef<Part> parts,
                                   const Value& count) {
  const auto stride_of = [&](const Part& part) { return view.axes[part.axis].stride; };
  if (llvm::any_of(parts, [&](const Part& part) {
        return !stride_of(part).defined() || !view.axes[part.axis].is_whole(part.extent);
      }))
    return std::nullopt;
  // An axis of extent 1 may have any stride.
  Value stride = stride_of(parts.front());
  for (const Part& part : parts.drop_front())
    stride = where(part.extent == 1, stride, stride_of(part));
  const bool has_unit =
      llvm::any_of(parts, [&](const Part& part) { return constant_of(stride_of(part)) == 1; });
  // Two swapped axes mostly merge only where one has extent 1. A bundle takes both cases, so that
  // its example does not decide which sizes it serves.
  Value is_trivial = false;
  if (parts.size() == 2 && !has_unit &&
      view.axes[parts[0].axis].order > view.axes[parts[1].axis].order) {
    const Value has_one = parts[0].extent == 1 || parts[1].extent == 1;
    if (tracing().call.can_decide(has_one)) is_trivial = has_one;
    if (tracing().call.decide(is_trivial, true)) return stride;
  }
  const auto is_spaced_by = [&](Value expected) {
    Value even = !is_trivial;
    for (const Part& part : llvm::reverse(parts)) {
      even = even && (part.extent == 1 || stride_of(part) == expected);
      expected = expected * part.extent;
    }
    return tracing().call.holds(even || count == 0);
  };
  if (has_unit && is_spaced_by(1)) return 1;
  return is_spaced_by(stride) ? std::optional(stride) : std::nullopt;
}

/// One mode for the parts, in row-major order, which the strides need not allow.
Layout merged(TensorState& view, llvm::ArrayRef<Part> parts) {
  Value count = 1;
  for (const Part& part : parts) count = count * part.extent;
  tracing().call.note_extent(count);
  if (const std::optional<Value> stride = merged_stride(view, parts, count)) {
    const int order = view.axes[parts.back().axis].order;
    for (const Part& part : parts) view.axes[part.axis] = {};
    return view.add_axis(Axis::whole(count, *stride, order), count);
  }
  Axis numbered = Axis::whole(count, {}, Axis::not_memory);
  std::vector<Layout> modes;
  for (const Part& part : llvm::reverse(parts)) modes.push_back(mode_along(part.axis, part.extent));
  numbered.inner = Layout::of(modes);
  numbered.ends_with_inner = llvm::all_of(
      parts, [&](const Part& part) { return view.axes[part.axis].is_whole(part.extent); });
  return view.add_axis(numbered, count);
}

/// The stride in global memory of a mode of one leaf.
std::optional<Value> stride_of(const TensorState& view, int mode) {
  const Layout given = view.layout.mode(mode), leaf = given.depth() ? coalesce(given) : given;
  if (!view.is_global() || leaf.depth() > 0) return std::nullopt;
  const Int& step = leaf.stride().value();
  if (step.is(0)) return 0;
  const Value& stride = view.axes[step.axis()].stride;
  if (!stride.defined()) return std::nullopt;
  return step.is(1) ? stride : stride * step;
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
int Tensor::rank() const { return state().layout.rank(); }

Value Tensor::dim(int axis, Location where) const {
  Trace::at(where);
  // Describing the tensor is slow, so only a mistake does.
  const bool exists = axis >= -rank() && axis < rank();
  return state().extent(checked_axis(axis, rank(), exists ? "" : describe(*this)));
}

Values Tensor::shape() const {
  Values extents;
  for (int mode = 0; mode < rank(); ++mode) extents.push_back(state().extent(mode));
  return extents;
}

Value Tensor::numel() const {
  Value count = 1;
  for (const Value& extent : shape()) count = count * extent;
  return count;
}

Value Tensor::stride(int axis, Location where) const {
  Trace::at(where);
  const std::optional<Value> stride = stride_of(state(), checked_axis(axis, rank(), "stride"));
  if (!stride) reject("axis {} of {} has no one stride", axis, describe(*this));
  return *stride;
}

bool Tensor::has_stride(int axis) const {
  return stride_of(state(), checked_axis(axis, rank(), "stride")).has_value();
}

bool Tensor::is_contiguous(int axis) const {
  const std::optional<Value> stride =
      stride_of(state(), checked_axis(axis, rank(), "is_contiguous"));
  return stride && constant_of(*stride) == 1;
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
           describe(*this), rank(), origin.size(), shape.size());
  if (llvm::any_of(shape, [](int64_t extent) { return extent < 1; }))
    reject("a tile's extents must be positive, not [{}]", fmt::join(shape, ","));
  std::vector<Layout> modes;
  for (int mode = 0; mode < rank(); ++mode) {
    const Int stride = move_origin(view, mode, origin[mode], "a tile's place");
    const int64_t place = mode + std::ssize(shape) - rank();
    if (place < 0) continue;
    modes.emplace_back(shape[place], stride);
    const Axis& axis = view.axes[stride.axis()];
    const int64_t first = constant_of(axis.origin).value_or(0);
    if (axis.storage && stride.is_constant() &&
        (first < 0 || first + (shape[place] - 1) * stride.value() >= *constant_of(axis.length)))
      reject("this tile of [{}] reaches outside {}", fmt::join(shape, ","), describe(*this));
  }
  view.layout = Layout::of(modes);
  return make_view(view);
}

Tensor Tensor::slice(int axis, const Operand& begin, const Operand& count) const {
  TensorState view = edited(*this, begin.where, "slice");
  const int mode = checked_axis(axis, rank(), "slice"), own = view.own_axis(mode);
  Axis& part = view.axes[own];
  const Value first = as_index(begin, "slice"), extent = as_index(count, "slice");
  // What the host can place becomes a tensor of its own, which TMA can have a map of.
  if (part.stride.defined() && part.is_whole(view.extent(mode)) &&
      tracing().call.holds(first >= 0 && extent >= 0 && extent <= part.length - first)) {
    view.address = view.address + cast(first, i64) * part.stride * size_of(view.dtype);
    part = Axis::whole(extent, part.stride, part.order);
  } else {
    part.origin = part.origin + first;
    part.base = part.origin;
    if (view.is_global()) {
      const bool has_edges = part.end.defined();
      part.begin = has_edges ? maximum(part.begin, part.origin) : part.origin;
      // In this order, a count that stands for "all the rest" cannot overflow.
      part.end = maximum(
          part.origin + (has_edges ? minimum(part.end - part.origin, extent) : extent), part.begin);
    }
  }
  view.aligned = false;
  view.replace_modes(mode, 1, {mode_along(own, extent)});
  return make_view(view);
}

Tensor Tensor::select(int axis, const Operand& index) const {
  TensorState view = edited(*this, index.where, "select");
  if (axis < 0 || axis >= rank()) axis = checked_axis(axis, rank(), describe(*this));
  move_origin(view, axis, index, "an index");
  view.replace_modes(axis, 1, {});
  return make_view(view);
}

Tensor Tensor::take(int axis, const Operand& indices) const {
  return take(axis, Values{indices}, indices.where);
}

Tensor Tensor::take(int first, const Values& indices, Location where) const {
  Trace::at(where);
  const int count = static_cast<int>(indices.size());
  TensorState view = state().is_indexed() && count == 1 ? state() : edited(*this, where, "take");
  first = checked_axis(first, rank(), "take");
  if (count == 0 || count > rank() - first)
    reject("take: {} has no {} axes from axis {} on", describe(*this), count, first);
  if (view.is_indexed() && view.layout.stride()[first] == IntTuple(0))
    reject("take: axis {} is indexed already", first);
  Shape line(rank() - count + 1, 1);
  for (int i = 0; i < count; ++i) {
    if (indices[i].rank() != 1)
      reject("take needs a tile of one axis, not {}", to_string(indices[i]));
    if (indices[i].dim(0) != indices[0].dim(0)) reject("take needs tiles of one length");
    line[first] = indices[i].dim(0);
    const int own = view.own_axis(first + i);
    view.axes[own].index = reshape(as_indices(indices[i], "take"), line);
  }
  view.replace_modes(first, count, {repeating(line[first])});
  return make_view(view);
}

Tensor elements(const Tensor& tensor, const Values& indices, Location where) {
  TensorState view = edited(tensor, where, "indexing");
  if (std::ssize(indices) != tensor.rank())
    reject("{} needs {} indices, not {}", describe(tensor), tensor.rank(), indices.size());
  std::vector<Layout> modes;
  for (const int64_t extent : common_shape(indices, "the indices")) modes.emplace_back(extent, 0);
  for (int mode = 0; mode < tensor.rank(); ++mode) {
    if (indices[mode].rank() == 0) {
      move_origin(view, mode, indices[mode], "an index");
    } else {
      const int own = view.own_axis(mode);
      view.axes[own].index = as_indices(indices[mode], "an index");
    }
  }
  view.layout = Layout::of(modes);
  return make_view(view);
}

Tensor Tensor::permute(const std::vector<int>& order, Location where) const {
  TensorState view = edited(*this, where, "permute");
  std::vector<int> axes;
  for (const int axis : order) axes.push_back(checked_axis(axis, rank(), "permute"));
  if (!std::ranges::is_permutation(axes, llvm::to_vector(llvm::seq(rank()))))
    reject("permute: the order must name each axis of {} once", describe(*this));
  std::vector<Layout> modes;
  for (const int axis : axes) modes.push_back(view.layout.mode(axis));
  view.layout = Layout::of(modes);
  return make_view(view);
}

Tensor Tensor::transpose(Location where) const {
  TensorState view = edited(*this, where, "transpose");
  if (rank() < 2) reject("transpose needs two axes, and got {}", describe(*this));
  view.replace_modes(rank() - 2, 2, {view.layout.mode(rank() - 1), view.layout.mode(rank() - 2)});
  return make_view(view);
}

Tensor Tensor::expand_dims(int axis, Location where) const {
  TensorState view = edited(*this, where, "expand_dims");
  view.replace_modes(checked_axis(axis, rank() + 1, "expand_dims"), 0, {new_mode(view, 1)});
  return make_view(view);
}

Tensor Tensor::broadcast_to(const Values& shape, Location where) const {
  TensorState view = edited(*this, where, "broadcast_to");
  if (std::ssize(shape) < rank())
    reject("{} does not broadcast to {} axes", describe(*this), shape.size());
  while (view.layout.rank() < std::ssize(shape)) view.replace_modes(0, 0, {new_mode(view, 1)});
  for (int mode = 0; mode < std::ssize(shape); ++mode) {
    const Value old = view.extent(mode), extent = as_index(shape[mode], "broadcast_to");
    if (is_same(old, extent)) continue;
    const Value same = old == extent;
    const int own = view.sole_axis(mode);
    Axis* axis = own >= 0 && view.axes[own].stride.defined() && view.axes[own].is_whole(old)
                     ? &view.axes[own]
                     : nullptr;
    if (axis && constant_of(axis->stride) != 1) {
      *axis = Axis::whole(extent,
                          constant_of(axis->stride) == 0 ? 0 : kiln::where(same, axis->stride, 0),
                          axis->order);
      view.replace_modes(mode, 1, {mode_along(own, extent)});
    } else if (!choose(same)) {
      if (axis) *axis = {};
      view.replace_modes(mode, 1, {new_mode(view, extent)});
    }
  }
  return make_view(view);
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
    reject("{} has no {} axes from axis {} on", describe(*this), merged_count, first);
  if (merged_count == 1) return *this;
  if (!view.is_global() && merged_count > 0) reject("the axes of a shared tensor cannot be merged");
  std::vector<Part> parts;
  for (int mode = first; mode < first + merged_count; ++mode) {
    const Part part{view.own_axis(mode), view.extent(mode)};
    Axis& axis = view.axes[part.axis];
    if (axis.is_whole(part.extent) && constant_of(axis.length) == 1)
      axis = {};
    else
      parts.push_back(part);
  }
  view.replace_modes(first, merged_count,
                     {parts.empty()       ? new_mode(view, 1)
                      : parts.size() == 1 ? mode_along(parts[0].axis, parts[0].extent)
                                          : merged(view, parts)});
  return make_view(view);
}

Tensor Tensor::unflatten(int axis, const Values& extents, Location where) const {
  TensorState view = edited(*this, where, "unflatten");
  const int mode = checked_axis(axis, rank(), "unflatten");
  if (!view.is_global()) reject("unflatten: a shared tensor keeps its axes");
  if (extents.empty()) reject("unflatten needs extents");
  const int own = view.own_axis(mode);
  const Axis whole = view.axes[own];
  const Value total = view.extent(mode);
  // The new axes' edges take the place of the old one's, if it was all in view.
  const bool strided = whole.is_whole(total) && !whole.inner;
  if (whole.is_whole(total)) view.axes[own] = {.inner = whole.inner};
  std::vector<Layout> modes;
  Value count = 1;
  for (const Value& given : llvm::reverse(extents)) {
    const Value extent = as_index(given, "unflatten");
    Axis part = strided ? Axis::whole(extent, whole.stride * count, whole.order)
                        : Axis::whole(extent, {}, Axis::not_memory);
    if (!strided) part.inner = Layout(mode_along(0, extent).shape(), traced_int(count).along(own));
    modes.insert(modes.begin(), view.add_axis(part, extent));
    count = count * extent;
  }
  if (tracing().call.can_decide(count == total))
    require(count == total, "unflatten: the extents' product is not the axis's extent");
  view.replace_modes(mode, 1, modes);
  return make_view(view);
}

Tensor Tensor::view(DType type, Location where) const {
  if (size_of(type) != size_of(dtype()))
    refuse_at(where, "view: {} and {} differ in size", name_of(dtype()), name_of(type));
  if (state().memory > Memory::registers)
    refuse_at(where, "view: {} keeps its type", describe(*this));
  TensorState view = state();
  view.dtype = type;
  return make_view(view);
}

Tensor Tensor::in_block(const Operand& rank) const {
  Trace::in_launch(rank.where, "in_block");
  if (!state().is_shared()) reject("in_block needs a shared tensor, not {}", describe(*this));
  const Value block = as_index(rank, "in_block");
  if (const int64_t known = constant_of(block).value_or(0); known < 0 || known >= cluster_size())
    reject("in_block: a cluster of {} has no block {}", cluster_size(), known);
  TensorState view = state();
  if (cluster_size() > 1) view.peer = cast(block, i32);
  return make_view(view);
}

Value Tensor::misalignment(Location where) const {
  const TensorState view = edited(*this, where, "misalignment");
  if (!view.is_global()) reject("misalignment needs a global tensor, not {}", describe(*this));
  const int size = size_of(dtype()), run = 16 / size;
  const auto is_multiple = [](const Value& value, int64_t divisor) {
    return ir::is_multiple_of(tracing().get(value), divisor);
  };
  Value offset = is_multiple(view.address, 16) ? Value(0) : cast(view.address & 15, i32) / size;
  for (const Axis& axis : resolve(view, {}).axes)
    if (!is_multiple(axis.stride, run) && !is_multiple(axis.origin, run))
      offset = offset + cast((axis.origin & (run - 1)) * (axis.stride & (run - 1)), i32);
  return offset & (run - 1);
}

Tensor Tensor::assume_aligned() const {
  TensorState view = state();
  view.aligned = true;
  return make_view(view);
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
