#include "dsl/trace/view.h"

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"

namespace kiln::detail {

namespace {

Value coordinate_of(const Resolved::Axis& axis, const Shape& shape) {
  const Dimension& dimension = axis.dimension;
  const Value first =
      dimension.index.defined() ? dimension.origin + dimension.index : dimension.origin;
  return axis.along < 0 || shape[axis.along] == 1 ? first : first + iota(shape, axis.along);
}

/// Replaces the axes that count in `space` by its parts.
void expand(Resolved& view, const Space& space, const Shape& shape) {
  const auto is_user = [&](const Resolved::Axis& axis) {
    return axis.dimension.space.get() == &space;
  };
  // Past the end of whole axes, one of the parts is past its own.
  const bool checks_itself = llvm::count_if(view.axes, is_user) == 1 &&
                             llvm::all_of(space.parts, std::mem_fn(&Dimension::is_whole));
  Value number = 0;
  for (const Resolved::Axis& axis : llvm::make_filter_range(view.axes, is_user)) {
    const Dimension& dimension = axis.dimension;
    number = number + coordinate_of(axis, shape) * dimension.stride;
    if (!checks_itself || constant_of(dimension.begin) != 0 ||
        !is_same(dimension.end, dimension.length))
      view.mask = view.mask && is_inside(axis, shape);
  }
  llvm::erase_if(view.axes, is_user);
  for (const Dimension& part : llvm::reverse(space.parts)) {
    const bool outermost = &part == &space.parts.front();
    const Value radix = maximum(part.extent, 1), digit = outermost ? number : number % radix;
    if (!outermost) number = number / radix;
    Dimension& placed = view.axes.emplace_back(Resolved::Axis{part}).dimension;
    if (digit.rank() == 0)
      placed.origin = placed.origin + digit;
    else
      placed.index = digit;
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

Dimension Dimension::whole(const Value& length, const Value& stride, int axis) {
  return {.extent = length, .length = length, .stride = stride, .axis = axis, .end = length};
}

bool Dimension::is_whole() const {
  return constant_of(origin) == 0 && constant_of(begin) == 0 && is_same(end, length) &&
         is_same(extent, length);
}

bool TensorState::is_indexed() const {
  return llvm::any_of(fixed, [](const Dimension& dimension) { return dimension.index.defined(); });
}

Tensor make_tensor(TensorState state) {
  return Tensor(std::make_shared<const TensorState>(std::move(state)));
}

Tensor global_tensor(DType type, const Value& address, const Values& extents, const Values& strides,
                     int resource) {
  TensorState state{.dtype = type, .address = address, .resource = resource};
  for (auto [axis, extent] : llvm::enumerate(extents))
    state.axes.push_back(Dimension::whole(extent, strides[axis], static_cast<int>(axis)));
  return make_tensor(state);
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
      .allocation = trace.wrap(
          trace.emit<ir::AllocOp>(memory, name, shape, storage, mlir::IntegerAttr()), type)};
  for (auto [axis, extent] : llvm::enumerate(shape))
    state.axes.push_back(Dimension::whole(extent, {}, static_cast<int>(axis)));
  return make_tensor(state);
}

Shape tile_shape(const Tensor& tensor, std::string_view what) {
  Shape shape;
  for (const Dimension& axis : tensor.state().axes) {
    const std::optional<int64_t> extent = constant_of(axis.extent);
    if (!extent)
      reject("{} needs constant extents, which {} has not; take a tile or window of it", what,
             to_string(tensor));
    shape.push_back(*extent);
  }
  return shape;
}

Resolved resolve(const TensorState& state, const Shape& shape) {
  Resolved view;
  for (const Dimension& dimension : state.fixed) view.axes.push_back({dimension});
  for (auto [along, dimension] : llvm::enumerate(state.axes))
    view.axes.push_back({dimension, shape.empty() ? -1 : static_cast<int>(along)});
  llvm::erase_if(view.axes, [](const Resolved::Axis& axis) {
    return axis.dimension.axis == Dimension::repeats;
  });
  for (;;) {
    std::shared_ptr<const Space> deepest;
    for (const Resolved::Axis& axis : view.axes)
      if (axis.dimension.space && (!deepest || axis.dimension.space->depth > deepest->depth))
        deepest = axis.dimension.space;
    if (!deepest) break;
    expand(view, *deepest, shape);
  }
  // An axis that can only be at its one element is of no account.
  llvm::erase_if(view.axes, [&](const Resolved::Axis& axis) {
    const Dimension& d = axis.dimension;
    return state.is_global() && constant_of(d.origin) == 0 && constant_of(d.begin) == 0 &&
           constant_of(d.end) == 1 && !d.index.defined() &&
           (axis.along < 0 || shape[axis.along] == 1);
  });
  std::ranges::stable_sort(view.axes, {},
                           [](const Resolved::Axis& axis) { return axis.dimension.axis; });
  return view;
}

Value is_inside(const Resolved::Axis& axis, const Shape& shape) {
  const Value coordinate = coordinate_of(axis, shape);
  return coordinate >= axis.dimension.begin && coordinate < axis.dimension.end;
}

Selection select(const Tensor& tensor, std::string_view what, const Value& mask,
                 bool check_bounds) {
  Trace& trace = tracing();
  const TensorState& state = tensor.state();
  Selection selection{tile_shape(tensor, what)};
  const Shape& shape = selection.shape;
  const mlir::Type element =
      mlir::getElementTypeOrSelf(trace.type_of(stored_type(state.dtype), shape));
  const Resolved view = resolve(state, shape);

  Values origins, begins, ends, lengths, strides;
  llvm::SmallVector<int> axes(shape.size(), -1);
  for (auto [position, axis] : llvm::enumerate(view.axes)) {
    const Dimension& dimension = axis.dimension;
    origins.push_back(dimension.origin);
    lengths.push_back(dimension.length);
    strides.push_back(dimension.stride);
    if (state.is_global() && check_bounds) {
      begins.push_back(dimension.begin);
      ends.push_back(dimension.end);
    }
    if (axis.along >= 0) axes[axis.along] = static_cast<int>(position);
    if (!dimension.index.defined()) continue;
    selection.indices.push_back(fitted(dimension.index, shape, what));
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
      if (const auto& s = axis.dimension.sweep; s && s->root_axis == order)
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
