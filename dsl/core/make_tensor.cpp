// New tensors: in registers, or over the memory of another under a new layout or type.

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/tensor_layouts.h"
#include "dsl/trace/integer.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

using Leaf = Layout::Leaf;

/// The least and the greatest offset of any coordinate, in 64 bits.
std::pair<Value, Value> reach_of(llvm::ArrayRef<Leaf> leaves, const Value& start) {
  Value low = start, high = start;
  for (const auto& [extent, stride] : leaves) {
    const Value span = (cast(extent, i64) - 1) * cast(stride, i64);
    low = low + minimum(span, 0);
    high = high + maximum(span, 0);
  }
  return {low, high};
}

Tensor global_with(const TensorState& old, const Int& start, const Layout& layout) {
  if (layout.is_swizzled()) reject("make_tensor: global memory takes no swizzle");
  std::vector<Leaf> memory;
  Value exists = true;
  for (const Axis& axis : old.axes) {
    if (!axis.stride.defined()) continue;
    memory.push_back({axis.length, axis.stride});
    exists = exists && axis.length > 0;
  }
  const auto [first, last] = reach_of(memory, cast(0, i64));
  const auto [low, high] = reach_of(layout.leaves(), cast(start, i64));
  Value empty = false;
  Values extents, strides;
  for (const auto& [extent, stride] : layout.leaves()) {
    empty = empty || Value(extent) <= 0;
    extents.push_back(extent);
    strides.push_back(stride);
  }
  require_leaf(where(empty || (exists && low >= first && high <= last), 1, 0),
               "make_tensor: " + to_string(layout) + " reaches past the memory of its tensor");
  const Value address = old.address + cast(start, i64) * size_of(old.dtype);
  TensorState view = global_tensor(old.dtype, address, extents, strides, old.resource).state();
  view.layout = layout.map([&, axis = 0](const Leaf& leaf) mutable {
    return Layout(leaf.extent, Int(1).along(axis++));
  });
  view.per_thread = old.per_thread || depends_on_thread(start);
  return make_view(view);
}

/// A layout of offsets into a shared tensor's storage as positions on its axes, if that is one.
std::optional<Layout> positions_in(const TensorState& view, const Layout& offsets) {
  std::vector<Layout> modes;
  for (const Axis& axis : view.axes)
    if (axis.storage) modes.push_back(*axis.storage);
  const Layout storage = Layout::of(modes), inverse = right_inverse(storage);
  if (inverse.size() != storage.cosize()) return std::nullopt;
  try {
    return composition(make_identity_layout(product_each(storage.shape())),
                       composition(inverse, offsets));
  } catch (const LayoutError&) {
    return std::nullopt;
  }
}

/// The same offsets, for a view whose type or swizzle may no longer be its allocation's.
Tensor respelled(TensorState view, const Offsets& offsets, int64_t capacity,
                 const TensorState& old) {
  const bool same = size_of(view.dtype) == size_of(old.dtype) && !old.by_address;
  const auto is_memory = [](const Axis& axis) { return axis.storage.has_value(); };
  const int64_t rank = llvm::count_if(old.axes, is_memory);
  const bool own_swizzle = old.swizzle.bits() > 0 && !llvm::any_of(old.axes, [](const Axis& axis) {
                             return axis.inner && axis.inner->is_swizzled();
                           });
  const bool linear = rank == 1 && !own_swizzle && old.axes[0].storage->stride() == IntTuple(1);
  if (view.is_shared() && !linear && same && view.swizzle == old.swizzle && !old.storage_is_open &&
      offsets.first().is(0) && (own_swizzle || old.swizzle.bits() == 0)) {
    if (const std::optional<Layout> positions = positions_in(old, offsets.layout)) {
      view.axes.resize(rank);
      for (Axis& axis : view.axes) axis.origin = axis.own = axis.base = 0;
      view.layout = *positions;
      view.offsets = offsets;
      view.partition.reset();
      return make_view(view);
    }
  }
  view.by_address = view.is_shared() && !(same && linear);
  return make_view(flattened(view, offsets, capacity));
}

Offsets offsets_for(const Tensor& tensor, std::string_view what) {
  const std::optional<Offsets> offsets = offsets_of(tensor.state());
  if (!offsets || tensor.state().matrix)
    reject("{} needs a view of memory that strides describe, not {}", what, describe(tensor));
  return *offsets;
}

/// Compact, in the order of the constant strides and then of the others. Stride 0 stays.
Layout compact_like(const Layout& layout, int64_t first) {
  const std::vector<Leaf> leaves = layout.leaves();
  const auto key = [&](size_t i) {
    return std::pair(leaves[i].stride.is_constant() ? leaves[i].stride.value() : INT64_MAX, i);
  };
  return layout.map([&, own = size_t{0}](const Leaf& leaf) mutable {
    int64_t stride = first;
    for (size_t other = 0; other < leaves.size(); ++other)
      if (key(other) < key(own) && !leaves[other].stride.is(0))
        stride *= leaves[other].extent.value();
    ++own;
    return Layout(leaf.extent, leaf.stride.is(0) || leaf.extent.is(1) ? 0 : stride);
  });
}

Tensor registers_like(const Tensor& tensor, std::optional<DType> type, bool first_mode_first) {
  tile_shape(tensor, "a register tensor");
  const std::optional<Offsets> offsets = offsets_of(tensor.state());
  // Registers are written one by one, so elements that repeat in memory get one each.
  const Layout given = offsets ? offsets->layout : Layout::column_major(shape(tensor));
  const Layout like = given.map([](const Leaf& leaf) {
    return Layout(leaf.extent, leaf.stride.is(0) ? Int(1) : leaf.stride);
  });
  Layout compact = compact_like(like, 1);
  if (first_mode_first) {
    std::vector<Layout> modes = like.modes();
    const Layout values = modes.empty() ? Layout() : Layout::column_major(modes[0].shape());
    if (modes.size() > 1) {
      modes = compact_like(Layout::of({modes.begin() + 1, modes.end()}), values.size()).modes();
      modes.insert(modes.begin(), values);
    }
    compact = modes.size() > 1 ? Layout::of(modes) : Layout::column_major(like.shape());
  }
  TensorState view = make_tensor(type.value_or(tensor.dtype()), compact).state();
  view.partition = tensor.state().partition;
  return make_view(view);
}

}  // namespace

Tensor make_tensor(const Pointer& start, const Layout& layout, Location where) {
  Trace::at(where);
  if (layout.axis_count() > 0) reject("make_tensor: {} gives no offsets", to_string(layout));
  const TensorState& old = start.tensor.state();
  Offsets offsets = offsets_for(start.tensor, "make_tensor");
  if (old.is_global()) return global_with(old, offsets.first() + start.offset, layout);

  TensorState view = old;
  if (layout.swizzle().bits() > 0) {
    view.swizzle = layout.swizzle();
    require_leaf(is_equal((offsets.first() + start.offset) % view.swizzle.period(), 0),
                 fmt::format("make_tensor: {} must start at a multiple of {} elements",
                             to_string(layout), view.swizzle.period()));
  }
  offsets.layout = layout.plain();
  offsets.add(start.offset, view.swizzle);
  offsets.add(layout.offset(), view.swizzle);
  const int64_t capacity = capacity_of(old), block = view.swizzle.block();
  const Int first = offsets.first(), end = first + layout.plain().span();
  require_leaf(
      (1 - is_less(first, 0)) *
          (1 - is_less(view.swizzle == old.swizzle ? capacity : capacity / block * block, end)),
      fmt::format("make_tensor: {} reaches past the {} elements of its tensor", to_string(layout),
                  capacity));
  view.per_thread |= depends_on_thread(start.offset);
  view.overhangs = false;
  return respelled(view, offsets, capacity, old);
}

Tensor make_tensor(DType type, const Layout& layout, Location where) {
  Trace::in_launch(where, "a register tensor");
  if (layout.is_swizzled() || layout.axis_count() > 0)
    reject("a register tensor needs a layout of plain offsets, not {}", to_string(layout));
  const TensorState view{.dtype = type,
                         .memory = Memory::registers,
                         .registers = std::make_shared<Registers>(type, layout.cosize()),
                         .per_thread = true};
  return make_view(flattened(view, {layout}, layout.cosize()));
}

Tensor make_tensor_like(const Tensor& tensor, std::optional<DType> type, Location where) {
  Trace::at(where);
  return registers_like(tensor, type, false);
}

Tensor make_fragment_like(const Tensor& tensor, std::optional<DType> type, Location where) {
  Trace::at(where);
  return registers_like(tensor, type, true);
}

Tensor recast(const Tensor& tensor, DType type, Location where) {
  Trace::at(where);
  const int from = size_of(tensor.dtype()), to = size_of(type);
  if (from == to) return tensor.view(type, where);
  if (tensor.dtype() == boolean || type == boolean) reject("recast: bools have no bits to keep");
  const std::string refusal = fmt::format("recast: {} is not whole, aligned elements of {}",
                                          to_string(tensor), name_of(type));
  const auto scaled = [&](const Int& count) {
    if (from > to) return count * (from / to);
    require_leaf(is_equal(count % (to / from), 0), refusal);
    return count / (to / from);
  };
  const auto scaled_layout = [&](const Layout& layout) {
    if (from > to) return downcast(layout, from / to);
    if (llvm::none_of(layout.leaves(), [&](const Leaf& leaf) {
          return leaf.stride.is(1) &&
                 (!leaf.extent.is_constant() || leaf.extent % (to / from) == 0);
        }))
      reject("{}", refusal);
    return upcast(layout, to / from);
  };

  const TensorState& old = tensor.state();
  TensorState view = old;
  view.dtype = type;
  Offsets offsets = offsets_for(tensor, "recast");
  if (!old.is_global()) {
    const Layout layout =
        scaled_layout(old.swizzle.bits() ? offsets.layout.swizzled(old.swizzle) : offsets.layout);
    view.swizzle = layout.swizzle();
    return respelled(
        view,
        {layout.plain(), scaled(offsets.constant), scaled(offsets.start), scaled(offsets.periods)},
        capacity_of(old) * from / to, old);
  }
  const auto unit = llvm::find_if(view.axes, [](const Axis& axis) {
    return axis.stride.defined() && constant_of(axis.stride) == 1;
  });
  if (unit == view.axes.end() ||
      llvm::any_of(view.axes, [](const Axis& a) { return a.inner.has_value(); }))
    reject("recast needs an axis of stride 1, which {} has not", to_string(tensor));
  const int along = static_cast<int>(unit - view.axes.begin());
  if (to > from) {
    require_leaf(is_equal(Int(view.address) % to, 0), refusal);
    view.address = assume_multiple(view.address, to);
  }
  for (Axis& axis : view.axes)
    if (&axis != &*unit && axis.stride.defined()) axis.stride = scaled(axis.stride);
  for (Value* count :
       {&unit->length, &unit->origin, &unit->own, &unit->base, &unit->begin, &unit->end})
    *count = scaled(*count);
  const std::vector<Leaf> steps =
      scaled_layout(view.layout.map([&](const Leaf& leaf) {
        return Layout(leaf.extent,
                      leaf.stride.axis() == along ? leaf.stride.along(Int::no_axis) : Int(0));
      })).leaves();
  view.layout = view.layout.map([&, next = steps.begin()](const Leaf& leaf) mutable {
    const Leaf& step = *next++;
    return leaf.stride.axis() == along ? Layout(step.extent, step.stride.along(along))
                                       : Layout(leaf.extent, leaf.stride);
  });
  view.offsets.reset();
  view.partition.reset();
  return make_view(view);
}

}  // namespace kiln
