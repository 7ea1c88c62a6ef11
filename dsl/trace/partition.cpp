#include "dsl/trace/partition.h"

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/tensor_memory.h"
#include "dsl/threads.h"
#include "dsl/trace/integer.h"

namespace kiln::detail {

namespace {

using Leaf = Layout::Leaf;

bool is_thread_index(const Int& index) {
  Trace& trace = tracing();
  return !index.is_constant() && trace.launch &&
         trace.launch->thread_indices.contains(trace.peek(index));
}

/// The coordinate of one thread's values in a shape (thread, value).
IntTuple pick_values(const IntTuple& shape, const Int& thread) {
  const int64_t count = shape[0].size();
  if (thread.is_constant() && thread >= count)
    throw LayoutError(fmt::format("this partition is among {} threads, and has no thread {}", count,
                                  thread.value()));
  return {count > 1 ? thread : Int(0), IntTuple::of(std::vector<IntTuple>(shape[1].rank(), _))};
}

/// The leaves that run along `axis`, by rising stride.
std::vector<Leaf> leaves_along(const Layout& layout, int axis) {
  std::vector<Leaf> leaves = layout.leaves();
  std::erase_if(leaves, [&](const Leaf& l) { return l.stride.axis() != axis || l.extent.is(1); });
  std::ranges::stable_sort(leaves, {}, [](const Leaf& leaf) { return leaf.stride.value(); });
  return leaves;
}

/// The modes of the parent that a partition still has something of.
std::vector<std::vector<Leaf>> covered_modes(const Partition& partition) {
  const Layout both = Layout::of({partition.threads, partition.values});
  std::vector<std::vector<Leaf>> modes;
  for (int mode = 0; mode < partition.parent.rank(); ++mode)
    if (std::vector<Leaf> leaves = leaves_along(both, mode);
        mode < partition.tiled_modes || !leaves.empty())
      modes.push_back(leaves);
  return modes;
}

/// `layout`, whose strides are those of `modes`, as column-major indices into a tile without gaps.
ThreadValueLayout packed_into_tile(const Layout& layout,
                                   const std::vector<std::vector<Leaf>>& modes) {
  Shape shape;
  std::map<std::pair<int, int64_t>, int64_t> strides;
  int64_t stride = 1;
  for (const std::vector<Leaf>& leaves : modes) {
    const int64_t first = stride;
    for (const Leaf& leaf : leaves)
      strides[{leaf.stride.axis(), leaf.stride}] =
          std::exchange(stride, stride * leaf.extent.value());
    shape.push_back(stride / first);
  }
  return {shape, layout.map([&](const Leaf& leaf) {
            return Layout(leaf.extent,
                          leaf.extent.is(1) ? 0 : strides[{leaf.stride.axis(), leaf.stride}]);
          })};
}

/// Strides along the parent's modes become strides along the axes of its memory.
Layout in_memory(const Layout& layout, const Layout& parent) {
  // Both kinds of axis count from 0, so the modes move out of the way first.
  const int shift = parent.axis_count();
  Layout result = layout.map([&](const Leaf& leaf) {
    return Layout(leaf.extent, leaf.stride.along(leaf.stride.axis() + shift));
  });
  for (int mode = 0; mode < parent.rank(); ++mode)
    result = substituted(result, mode + shift, parent.mode(mode));
  return result;
}

const Partition& partition_of(const Tensor& view, std::string_view what) {
  if (!view.state().partition)
    reject("{} needs a partition that `get_slice(thread())` made, not {}", what, describe(view));
  return *view.state().partition;
}

/// Which thread has which element of the rows and columns of tensor memory that a view covers.
std::pair<TensorMemory, ThreadValueLayout> share_of_columns(const Tensor& view,
                                                            std::string_view what) {
  const Partition& partition = partition_of(view, what);
  const Layout both =
      Layout::of({in_memory(partition.threads, partition.parent), view.state().layout});
  const std::vector<std::vector<Leaf>> modes{leaves_along(both, 0), leaves_along(both, 1)};
  TensorState whole = view.state();
  whole.layout = Layout::of({Layout::from_leaves(modes[0]), Layout::from_leaves(modes[1])});
  whole.per_thread = false;
  return {columns_of(make_view(whole)), packed_into_tile(both, modes)};
}

bool is_whole_accumulator(const Tensor& view) {
  const TensorState& state = view.state();
  return state.registers && state.registers->tile() && state.partition &&
         state.layout.size() == capacity_of(state) &&
         view.dtype() == state.registers->tile()->dtype();
}

ThreadAccess access_for(const Tensor& view, const AccessOptions& options) {
  return {.mask = options.mask.defined() ? spread(cast(options.mask, boolean), view) : Values(),
          .check_bounds = options.check_bounds,
          .cache = options.cache};
}

}  // namespace

void check_fit(const IntTuple& shape, const IntTuple& extents, const std::string& pattern) {
  const auto fits = [](const IntTuple& mode, const IntTuple& extent) {
    const Int size = mode.product();
    return !size.is_constant() || size % extent.product() == 0;
  };
  if (extents.rank() > shape.rank() ||
      !std::ranges::equal(shape.modes().first(extents.rank()), extents.modes(), fits))
    throw LayoutError(fmt::format("{} covers {}, which does not divide the shape {}", pattern,
                                  to_string(extents), to_string(shape)));
}

Tensor partitioned(const Tensor& tensor, const LayoutChange& divide, const Int& thread,
                   int tiled_modes) {
  TensorState view = tensor.state();
  const Layout parent = view.layout;
  const bool was_shared = !view.per_thread && view.memory != Memory::registers;
  view.partition.reset();
  view = transformed(view, divide);
  const IntTuple shape = view.layout.shape();
  const int64_t count = shape[0].size();
  const bool by_role = count > 1 && is_thread_index(thread);
  if (const int threads = by_role ? current_role().warps * 32 : 0;
      by_role && (threads < count || (threads > count && !tracing().scopes.is_in_when())))
    reject("this partition is among {} threads, and the role has {}", count, threads);

  const IntTuple coordinate = pick_values(shape, thread);
  view = sliced(view, coordinate, true);
  if (was_shared && (by_role || count == 1)) {
    const Layout places = nested_like(divide(make_identity_layout(parent.shape())), shape);
    view.partition = {parent, places.mode(0), kept_modes(places, coordinate), tiled_modes};
  }
  return make_view(view);
}

OffsetLayout values_of(const Layout& layout, const Layout& divided, const Int& thread) {
  return slice(keeping_swizzle(layout, divided), pick_values(divided.shape(), thread));
}

bool is_threads_own(const Tensor& view) {
  const TensorState& state = view.state();
  return state.memory >= Memory::registers || state.by_address ||
         (state.per_thread && view.rank() > 0 && !state.is_indexed());
}

ThreadValueLayout tile_layout_of(const Tensor& view) {
  const std::optional<Partition>& partition = view.state().partition;
  if (partition && partition->threads.size() > 1)
    return packed_into_tile(Layout::of({partition->threads, partition->values}),
                            covered_modes(*partition));
  const int warps = current_role().warps;
  const int64_t count = ir::product(tile_shape(view, "an access"));
  return {{warps, 32, count}, Layout({{32, warps}, count}, {{warps, 1}, 32 * warps})};
}

Tensor whole_of(const Tensor& view, std::string_view what) {
  const Partition& partition = partition_of(view, what);
  std::vector<Layout> modes;
  for (const std::vector<Leaf>& leaves : covered_modes(partition))
    modes.push_back(coalesce(in_memory(coalesce(Layout::from_leaves(leaves)), partition.parent)));
  TensorState whole = view.state();
  whole.layout = Layout::of(modes);
  for (Axis& axis : whole.axes) axis.own = 0;
  whole.offsets.reset();
  whole.partition.reset();
  whole.per_thread = false;
  return make_view(whole);
}

TensorMemory columns_of(const Tensor& view) {
  TensorState state = view.state();
  if (state.layout.rank() != 2) state.layout = coalesce(state.layout);
  const TensorMemory& matrix = *state.matrix;
  if (state.layout.rank() != 2 || !state.is_box() || state.sole_axis(0) != 0 ||
      constant_of(state.axes[0].origin) != 0 || constant_of(state.extent(0)) != matrix.shape[0])
    reject("tensor memory is reached by neighbouring columns of all its rows, not as {}",
           to_string(state.layout));
  return matrix.columns(state.axes[1].origin, state.layout.mode(1).size());
}

Elements read_elements(const Tensor& view, const ThreadAccess& access, std::string_view what) {
  if (!view.state().matrix) return ThreadView(view, what).read(access);
  const auto [columns, layout] = share_of_columns(view, what);
  return as_elements(fragment(load_columns(columns, &layout), layout));
}

void write_elements(const Tensor& view, llvm::ArrayRef<Element> elements,
                    const ThreadAccess& access, std::string_view what) {
  if (!view.state().matrix) return ThreadView(view, what).write(elements, access);
  if (!access.mask.empty()) reject("{}: tensor memory takes no mask", what);
  const auto [columns, layout] = share_of_columns(view, what);
  store_columns(columns, from_fragment(scalars_of(elements, view.dtype()), layout), &layout);
}

Values spread(const Value& value, const Tensor& view) {
  if (value.rank() == 0) return Values(ir::product(tile_shape(view, "an access")), value);
  if (view.rank() == 0) reject("one element takes a scalar, not {}", to_string(value));
  const ThreadValueLayout layout = tile_layout_of(view);
  return fragment(broadcast_to(value, layout.shape), layout);
}

Value gathered(const Values& scalars, const Tensor& view) {
  return view.rank() == 0 ? scalars[0] : from_fragment(scalars, tile_layout_of(view));
}

Value load_own(const Tensor& view, const AccessOptions& options) {
  const TensorState& state = view.state();
  const bool masks = options.mask.defined(), pads = constant_of(options.padding) != 0;
  if (!masks && is_whole_accumulator(view)) return *state.registers->tile();
  if (!masks && state.matrix && !state.per_thread) return load_columns(columns_of(view), nullptr);
  const ThreadAccess access = access_for(view, options);
  Values scalars = scalars_of(read_elements(view, access, "load"), view.dtype());
  const bool in_memory = state.is_global() || state.is_shared();
  if (pads || (masks && !in_memory)) {
    const Values padding =
        spread(converted_safely(options.padding, view.dtype(), "the padding"), view);
    const std::optional<ThreadView> edges =
        in_memory ? std::optional(ThreadView(view, "load")) : std::nullopt;
    for (auto [i, scalar] : llvm::enumerate(scalars))
      scalar = where((edges ? edges->inside(static_cast<int64_t>(i)) : Value(true)) &&
                         (masks ? access.mask[i] : Value(true)),
                     scalar, padding[i]);
  }
  return gathered(scalars, view);
}

void store_own(const Tensor& view, const Value& value, const AccessOptions& options) {
  const TensorState& state = view.state();
  const Value typed = converted_safely(value, view.dtype(), "a store to this tensor");
  const bool masks = options.mask.defined();
  if (!masks && state.matrix && !state.per_thread)
    return store_columns(columns_of(view), typed, nullptr);
  if (!masks && is_whole_accumulator(view) && (typed.rank() > 0 || Trace::literal(value))) {
    *state.registers->tile() = typed;
    return;
  }
  const ThreadAccess access = access_for(view, options);
  write_elements(view, as_elements(spread(typed, view)), access, "store");
}

Value valid_own(const Tensor& view) {
  const ThreadView own(view, "valid");
  Values inside;
  for (int64_t i = 0; i < own.count(); ++i) inside.push_back(own.inside(i));
  return gathered(inside, view);
}

}  // namespace kiln::detail
