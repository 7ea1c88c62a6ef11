#include "dsl/trace/view.h"

#include "compiler/ir/distribution.h"
#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/integer.h"

namespace kiln::detail {

namespace {

Value coordinate_of(const Resolved::Placed& axis, const Shape& shape) {
  const Value first = axis.index.defined() ? axis.origin + axis.index : axis.origin;
  return axis.along < 0 || shape[axis.along] == 1 ? first : first + iota(shape, axis.along);
}

/// Moves the position on an axis that numbers a layout to the axes of that layout.
void expand(Resolved& view, const Resolved::Placed& axis, const Shape& shape) {
  const bool implied =
      axis.ends_with_inner && constant_of(axis.begin) == 0 && is_same(axis.end, axis.length);
  if (axis.end.defined() && !implied) view.mask = view.mask && is_inside(axis, shape);
  if (axis.inner->axis_count() == 0) return;
  const Int number = traced_int(coordinate_of(axis, shape));
  for (auto [part, step] : llvm::zip(view.axes, axis.inner->position(number))) {
    const Value distance = step;
    if (distance.rank() > 0)
      part.index = part.index.defined() ? part.index + distance : distance;
    else if (!step.is(0))
      part.origin = part.origin + distance;
  }
}

/// `value` as an access's operand: a scalar, or a tile of the window's rank.
mlir::Value fitted(const Value& value, const Shape& shape, std::string_view what) {
  Shape own = value.shape();
  if (!own.empty() && own.size() < shape.size())
    own.insert(own.begin(), shape.size() - own.size(), 1);
  if (!own.empty() && !std::ranges::equal(own, shape, [](int64_t from, int64_t to) {
        return from == 1 || from == to;
      }))
    reject("{}: the mask, {}, does not broadcast to [{}]", what, to_string(value),
           fmt::join(shape, ","));
  return tracing().get(reshape(value, own));
}

}  // namespace

Axis Axis::whole(const Value& length, const Value& stride, int order) {
  return {.length = length, .stride = stride, .order = order, .end = length};
}

bool Axis::is_whole(const Value& extent) const {
  return end.defined() && constant_of(origin) == 0 && constant_of(own) == 0 &&
         constant_of(begin) == 0 && is_same(end, length) && is_same(extent, length);
}

void Offsets::add(const Int& term, const Swizzle& swizzle) {
  if (term.is_constant()) {
    constant += term.value();
    return;
  }
  Int& sum = swizzle.bits() > 0 && term.divisor() % swizzle.period() == 0 ? periods : start;
  sum = sum + term;
}

Layout mode_along(int axis, const Value& extent) {
  const std::optional<int64_t> known = constant_of(extent);
  return {known > 0 ? Int(*known) : traced_int(extent), Int(1).along(axis)};
}

bool TensorState::is_indexed() const {
  return llvm::any_of(axes, [](const Axis& axis) { return axis.index.defined(); });
}

Value TensorState::extent(int mode) const { return layout.shape()[mode].product(); }

Layout TensorState::add_axis(const Axis& axis, const Value& extent) {
  axes.push_back(axis);
  return mode_along(static_cast<int>(axes.size()) - 1, extent);
}

int TensorState::sole_axis(int mode) const {
  const IntTuple& nested = layout.stride()[mode];
  const IntTuple stride = nested.is_tuple() ? coalesce(layout.mode(mode)).stride() : nested;
  if (stride.is_tuple() || !stride.value().is(1)) return -1;
  const int axis = stride.value().axis();
  const auto runs_along = [&](const Layout& other) {
    return llvm::any_of(other.leaves(), [&](const Layout::Leaf& leaf) {
      return leaf.stride.axis() == axis && !leaf.extent.is(1);
    });
  };
  for (int other = 0; other < layout.rank(); ++other)
    if (other != mode && runs_along(layout.mode(other))) return -1;
  for (const Axis& other : axes)
    if (other.inner && runs_along(*other.inner)) return -1;
  return axis;
}

int TensorState::own_axis(int mode) {
  int axis = sole_axis(mode);
  if (axis >= 0 && !layout.shape()[mode].is_tuple()) return axis;
  if (axis < 0) {
    axis = static_cast<int>(axes.size());
    axes.push_back({.inner = layout.mode(mode)});
  }
  replace_modes(mode, 1, {mode_along(axis, extent(mode))});
  return axis;
}

void TensorState::replace_modes(int first, int count, const std::vector<Layout>& modes) {
  std::vector<Layout> all = layout.modes();
  all.insert(all.erase(all.begin() + first, all.begin() + first + count), modes.begin(),
             modes.end());
  layout = Layout::of(all);
}

bool TensorState::is_box() const {
  const auto is_memory = [&](int mode) {
    const int axis = sole_axis(mode);
    return axis >= 0 && !axes[axis].inner;
  };
  return !by_address && !per_thread && !overhangs && !is_indexed() &&
         llvm::all_of(llvm::seq(layout.rank()), is_memory);
}

Tensor make_view(TensorState state) {
  return Tensor(std::make_shared<const TensorState>(std::move(state)));
}

Tensor global_tensor(DType type, const Value& address, const Values& extents, const Values& strides,
                     int resource) {
  TensorState state{.dtype = type, .address = address, .resource = resource};
  std::vector<Layout> modes;
  for (auto [axis, extent] : llvm::enumerate(extents))
    modes.push_back(
        state.add_axis(Axis::whole(extent, strides[axis], static_cast<int>(axis)), extent));
  state.layout = Layout::of(modes);
  return make_view(state);
}

Swizzle hardware_swizzle(int bytes, DType type) {
  return {llvm::Log2_32(bytes / 16), llvm::Log2_32(16 / size_of(type)), 3};
}

Tensor shared_tensor(const Shape& shape, DType type, std::string_view name,
                     ir::StorageAttr storage) {
  Trace& trace = tracing();
  double bytes = size_of(type);
  for (const int64_t extent : shape) bytes *= extent < 1 ? infinity : static_cast<double>(extent);
  if (bytes == infinity) reject("shared: the extents of '{}' must be positive", name);
  if (bytes > trace.options.target->shared_bytes)
    reject("'{}', {}[{}], needs {:.0f} bytes of shared memory, and {} has {}", name, name_of(type),
           fmt::join(shape, ","), bytes, trace.options.target->name,
           trace.options.target->shared_bytes);
  const auto memory =
      trace.builder.getType<ir::MemoryType>(trace.type_of(stored_type(type)), shape.size());
  TensorState state{
      .dtype = type,
      .memory = Memory::shared,
      .allocation = trace.wrap(
          trace.emit<ir::AllocOp>(memory, name, shape, storage, mlir::IntegerAttr()), type),
      .layout = make_identity_layout(IntTuple::of(shape)),
      .storage_is_open = !storage};
  if (storage && storage.getSwizzle()) state.swizzle = hardware_swizzle(storage.getSwizzle(), type);
  const Layout offsets = storage ? ir::storage_layout(storage) : Layout::row_major(shape);
  for (const int axis : llvm::seq<int>(std::ssize(shape))) {
    state.axes.push_back(Axis::whole(shape[axis], {}, axis));
    state.axes.back().storage = offsets.mode(axis);
  }
  return make_view(state);
}

std::string describe(const Tensor& tensor) {
  constexpr std::string_view places[] = {"global", "shared", "register", "tensor memory",
                                         "coordinates"};
  const auto extents = llvm::map_to_vector(tensor.shape(), [](const Value& extent) {
    const std::optional<int64_t> known = constant_of(extent);
    return known ? std::to_string(*known) : "?";
  });
  return fmt::format("{} {}[{}]", places[static_cast<int>(tensor.state().memory)],
                     name_of(tensor.dtype()), fmt::join(extents, ","));
}

Shape tile_shape(const Tensor& tensor, std::string_view what) {
  Shape shape;
  for (const Value& size : tensor.shape()) {
    const std::optional<int64_t> extent = constant_of(size);
    if (!extent)
      reject("{} needs constant extents, which {} has not; take a tile or window of it", what,
             describe(tensor));
    shape.push_back(*extent);
  }
  return shape;
}

Resolved resolve(TensorState state, const Shape& shape) {
  const auto own = llvm::map_to_vector(llvm::seq<int>(std::ssize(shape)),
                                       [&](int mode) { return state.own_axis(mode); });
  Resolved view;
  for (Axis& axis : state.axes) {
    if (constant_of(axis.own) != 0) axis.origin = axis.origin + axis.own;
    view.axes.push_back({axis});
  }
  for (auto [mode, axis] : llvm::enumerate(own)) view.axes[axis].along = static_cast<int>(mode);
  for (const Resolved::Placed& axis : llvm::reverse(view.axes))
    if (axis.inner) expand(view, axis, shape);
  llvm::erase_if(view.axes, [&](const Resolved::Placed& axis) {
    // An axis that can only be at its one element is of no account.
    return axis.order == Axis::not_memory ||
           (state.is_global() && constant_of(axis.origin) == 0 && constant_of(axis.begin) == 0 &&
            constant_of(axis.end) == 1 && !axis.index.defined() &&
            (axis.along < 0 || shape[axis.along] == 1));
  });
  std::ranges::stable_sort(view.axes, {}, [](const Resolved::Placed& axis) {
    return std::pair(axis.order, axis.along);
  });
  return view;
}

Value is_inside(const Resolved::Placed& axis, const Shape& shape) {
  const Value coordinate = coordinate_of(axis, shape);
  return coordinate >= axis.begin && coordinate < axis.end;
}

Selection select(const Tensor& tensor, std::string_view what, const Value& mask,
                 bool check_bounds) {
  Trace& trace = tracing();
  const TensorState& state = tensor.state();
  if (!state.is_global() && !state.is_shared())
    reject("{} needs global or shared memory, not {}", what, describe(tensor));
  if (state.by_address)
    reject(
        "{} cannot take this view of shared memory, which only `load`, `store` and `copy` of a "
        "thread's own elements reach",
        what);
  Selection selection{tile_shape(tensor, what)};
  const Shape& shape = selection.shape;
  const mlir::Type element =
      mlir::getElementTypeOrSelf(trace.type_of(stored_type(state.dtype), shape));
  Resolved view = resolve(state, shape);

  Values origins, begins, ends, lengths, strides;
  llvm::SmallVector<int> axes(shape.size(), -1);
  for (auto [position, axis] : llvm::enumerate(view.axes)) {
    origins.push_back(axis.origin);
    lengths.push_back(axis.length);
    strides.push_back(axis.stride);
    if (state.is_global() && check_bounds) {
      begins.push_back(axis.begin);
      ends.push_back(axis.end);
    }
    if (state.is_shared() && state.overhangs) view.mask = view.mask && is_inside(axis, shape);
    if (axis.along >= 0) axes[axis.along] = static_cast<int>(position);
    if (!axis.index.defined()) continue;
    selection.indices.push_back(fitted(axis.index, shape, what));
    selection.index_axes.push_back(static_cast<int>(position));
  }
  const Value edges = check_bounds ? view.mask : true;
  const Value wanted = !mask.defined()           ? edges
                       : constant_of(edges) == 1 ? cast(mask, boolean)
                                                 : edges && mask;
  if (constant_of(wanted) != 1) selection.mask = fitted(wanted, shape, what);

  llvm::SmallVector<int> sweeps;
  for (const int order : llvm::seq<int>(std::ssize(view.axes)))
    for (auto [position, axis] : llvm::enumerate(view.axes))
      if (const auto& s = axis.sweep; s && s->root_axis == order)
        sweeps.append({static_cast<int>(position), s->lower, s->upper, s->step, s->span});

  const mlir::Value root =
      state.is_global()
          ? trace.emit<ir::GlobalOp>(
                trace.builder.getType<ir::MemoryType>(element, view.axes.size()),
                trace.get(state.address), trace.get(lengths), trace.get(strides), state.resource)
          : trace.get(state.allocation);
  selection.window = trace.emit<ir::WindowOp>(
      trace.builder.getType<ir::WindowType>(mlir::RankedTensorType::get(shape, element)), root,
      trace.get(origins), trace.get(begins), trace.get(ends),
      state.peer.defined() ? trace.get(state.peer) : mlir::Value(), axes, state.aligned, sweeps);
  return selection;
}

}  // namespace kiln::detail
