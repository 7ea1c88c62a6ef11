#include "dsl/trace/offsets.h"

#include <numeric>

#include "dsl/core/math.h"
#include "dsl/trace/integer.h"

namespace kiln::detail {

namespace {

using Leaf = Layout::Leaf;

/// Leaves that reach every value that `origin` may have, for composition to check their sums.
std::vector<Layout> reach_of(const Int& origin, const Layout& inner) {
  if (origin.is(0)) return {};
  if (!origin.is_constant()) {
    const int64_t step = std::gcd(origin.divisor(), inner.size());
    return {Layout(inner.size() / step, step)};
  }
  std::vector<Layout> digits;
  int64_t place = 1;
  for (const Leaf& leaf : inner.leaves()) {
    digits.emplace_back(2, origin / place % leaf.extent * place);
    place *= leaf.extent.value();
  }
  return digits;
}

/// `change(layout)`, with the modes of `like`; empty if the algebra refuses.
std::optional<Layout> changed(const Layout& layout, const LayoutChange& change,
                              const std::optional<IntTuple>& like) {
  try {
    Layout result = change(layout);
    if (!like) return result;
    return like->is_tuple() || result.rank() == 1 ? nested_like(result, *like)
                                                  : Layout::of({result});
  } catch (const LayoutError&) {
    return std::nullopt;
  }
}

/// A new axis that counts through `layout`, as a layout of the same shape.
Layout numbered(TensorState& view, const Layout& layout) {
  const Int step = view.add_axis({.inner = layout}, 1).stride().value();
  return substituted(make_identity_layout({layout.shape()}).mode(0), 0, Layout(1, step));
}

Layout changed_positions(TensorState& view, const LayoutChange& change,
                         const std::optional<IntTuple>& like) {
  if (const auto result = changed(view.layout, change, like)) return *result;
  // Without offsets to vouch for it, a refusal stands where it would for a compact layout.
  if (!like) change(Layout::column_major(view.layout.shape()));
  std::vector<Layout> modes = view.layout.modes();
  for (Layout& mode : modes)
    if (mode.depth() > 0) mode = numbered(view, mode);
  if (const auto result = changed(Layout::of(modes), change, like)) return *result;
  const Layout all = numbered(view, Layout::of(modes));
  if (const auto result = changed(all, change, like)) return *result;
  return change(coalesce(all));
}

/// Whether the view's layout may go further on some axis than `before` did.
bool reaches_further(const TensorState& view, const Layout& before) {
  const auto reach = [](const Layout& layout, int axis) {
    Int last = 0;
    for (const auto& [extent, stride] : layout.leaves())
      if (stride.axis() == axis) last = last + (extent - 1) * stride.along(Int::no_axis);
    return last;
  };
  return llvm::any_of(llvm::seq(view.layout.axis_count()), [&](int axis) {
    const bool is_new = axis >= before.axis_count() && view.axes[axis].inner;
    const Int limit = is_new ? view.axes[axis].inner->shape().product() - 1 : reach(before, axis);
    return !is_less(limit, reach(view.layout, axis)).is(0);
  });
}

}  // namespace

Layout nested_like(const Layout& layout, const IntTuple& shape) {
  if (!shape.is_tuple() || layout.shape() == shape) return layout;
  const auto same_size = [](const IntTuple& a, const IntTuple& b) {
    return is_known_equal(a.product(), b.product());
  };
  if (layout.depth() == 0 || !std::ranges::equal(layout.shape().modes(), shape.modes(), same_size))
    return composition(layout, Layout::column_major(shape));
  std::vector<Layout> modes = layout.modes();
  for (auto [mode, wanted] : llvm::zip(modes, shape.modes())) mode = nested_like(mode, wanted);
  return Layout::of(modes);
}

Layout substituted(const Layout& layout, int axis, const Layout& inner, const Int& origin) {
  Layout plain = inner.depth() > 0 ? coalesce(inner.plain()) : inner.plain();
  const auto is_along = [&](const Leaf& leaf) { return leaf.stride.axis() == axis; };
  const auto steps = [](const Leaf& leaf) { return leaf.stride.along(Int::no_axis); };
  const auto each = [&](const std::function<Layout(const Leaf&)>& replace) {
    return layout.map([&](const Leaf& leaf) {
      return is_along(leaf) ? replace(leaf) : Layout(leaf.extent, leaf.stride);
    });
  };
  if (plain.depth() == 0)
    return each([&](const Leaf& l) { return Layout(l.extent, steps(l) * plain.stride().value()); });

  std::vector<Layout> parts;
  for (const Leaf& leaf : layout.leaves())
    if (is_along(leaf)) parts.emplace_back(leaf.extent, steps(leaf));
  if (parts.empty()) return layout;
  if (origin.is(0) && parts == std::vector{Layout(plain.shape().product(), 1)})
    return each([&](const Leaf&) { return plain; });
  llvm::append_range(parts, reach_of(origin, plain));
  const Layout composed = composition(plain, Layout::of(parts));
  return each([&, next = 0](const Leaf&) mutable { return composed.mode(next++); });
}

std::optional<Offsets> offsets_of(const TensorState& view) {
  if (view.offsets || view.is_indexed() || view.memory == Memory::none) return view.offsets;
  std::vector<Int> origins;
  for (const Axis& axis : view.axes) origins.push_back(Int(axis.origin) + Int(axis.own));
  try {
    Offsets offsets{view.layout};
    for (int index = static_cast<int>(view.axes.size()) - 1; index >= 0; --index) {
      const Axis& axis = view.axes[index];
      const Int& origin = origins[index];
      if (axis.inner) {
        offsets.layout = substituted(offsets.layout, index, *axis.inner, origin);
        for (auto [sum, step] : llvm::zip(origins, axis.inner->plain().position(origin)))
          sum = sum + step;
      } else if (axis.storage) {
        offsets.layout = substituted(offsets.layout, index, *axis.storage, origin);
        offsets.add((*axis.storage)(origin), view.swizzle);
      } else if (axis.stride.defined()) {
        // The index type holds the distance between any two elements of the call's own tensors.
        // It may not hold that from an origin before the first.
        const bool fits = view.resource != addressed_resource &&
                          ir::is_never_negative(tracing().get(Value(origin)));
        const Int stride = fits ? axis.stride : cast(axis.stride, i64);
        offsets.layout = substituted(offsets.layout, index, Layout(1, stride));
        offsets.add(origin * stride, view.swizzle);
      }
    }
    return offsets;
  } catch (const LayoutError&) {
    return std::nullopt;
  }
}

Layout public_layout(const TensorState& view) {
  const std::optional<Offsets> offsets = view.storage_is_open ? std::nullopt : offsets_of(view);
  if (!offsets) return view.layout;
  return view.swizzle.bits() > 0 ? offsets->layout.swizzled(view.swizzle, offsets->first())
                                 : offsets->layout;
}

TensorState transformed(TensorState view, const LayoutChange& change) {
  if (view.is_indexed()) reject("the layout algebra must come before `take` or `elements`");
  if (!view.storage_is_open) view.offsets = offsets_of(view);
  std::optional<IntTuple> like;
  if (view.offsets) {
    view.offsets->layout = change(view.offsets->layout);
    like = view.offsets->layout.shape();
  }
  const Layout before = view.layout;
  view.layout = changed_positions(view, change, like);
  if (!view.is_global()) view.overhangs |= reaches_further(view, before);
  if (!view.partition) return view;
  if (const auto values = changed(view.partition->values, change, view.layout.shape()))
    view.partition->values = *values;
  else
    view.partition.reset();
  return view;
}

TensorState sliced(TensorState view, const IntTuple& coordinate, bool own) {
  if (view.is_indexed()) reject("a coordinate must come before `take` or `elements`");
  if (view.offsets) {
    // Term by term, so that constants can become immediates.
    Layout& layout = view.offsets->layout;
    const Layout kept = kept_modes(layout, coordinate);
    for (int mode = 0; mode < coordinate.rank(); ++mode)
      view.offsets->add((coordinate.is_tuple() ? layout.mode(mode) : layout)(coordinate[mode]),
                        view.swizzle);
    layout = kept;
  }
  for (auto [axis, step] : llvm::zip(view.axes, view.layout.position(coordinate))) {
    Value& origin = own ? axis.own : axis.origin;
    if (!step.is(0)) origin = Int(origin) + step;
  }
  view.layout = kept_modes(view.layout, coordinate);
  view.aligned = false;
  const bool by_thread = depends_on_thread(coordinate);
  view.per_thread |= by_thread;
  if (by_thread) view.partition.reset();
  if (view.partition) view.partition->values = kept_modes(view.partition->values, coordinate);
  return view;
}

Axis flat_axis(int64_t capacity) {
  Axis axis = Axis::whole(capacity, {}, 0);
  axis.storage = Layout(capacity, 1);
  return axis;
}

int64_t capacity_of(const TensorState& view) {
  int64_t count = 1;
  for (const Axis& axis : view.axes)
    if (axis.storage) count += axis.storage->cosize() - 1;
  return count;
}

TensorState flattened(TensorState view, const Offsets& offsets, int64_t capacity) {
  view.axes.clear();
  view.axes.push_back(flat_axis(capacity));
  // A tile's accesses go by position, so there the swizzle is an axis of its own.
  if (view.swizzle.bits() > 0)
    view.axes.push_back({.inner = mode_along(0, capacity).swizzled(view.swizzle)});
  view.axes.back().origin = offsets.first();
  const Int step = Int(1).along(static_cast<int>(view.axes.size()) - 1);
  view.layout =
      offsets.layout.map([&](const Leaf& leaf) { return Layout(leaf.extent, leaf.stride * step); });
  view.offsets = offsets;
  view.storage_is_open = false;
  view.partition.reset();
  return view;
}

}  // namespace kiln::detail
