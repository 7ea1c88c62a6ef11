#pragma once

#include "dsl/trace/view.h"

// The layout algebra on a tensor's state. It acts alike on the offsets, which give addresses, and
// on the positions, which give edges.
namespace kiln::detail {

/// `layout`, respelled so that a coordinate of `shape` is one of it too.
Layout nested_like(const Layout& layout, const IntTuple& shape);
/// `layout`, with its steps along `axis` taken through `inner` from the coordinate `origin` on.
Layout substituted(const Layout& layout, int axis, const Layout& inner, const Int& origin = 0);

/// Empty if no layout gives the view's offsets, as for a gather.
std::optional<Offsets> offsets_of(const TensorState& view);
/// What `Tensor::layout` gives.
Layout public_layout(const TensorState& view);

using LayoutChange = std::function<Layout(const Layout&)>;
/// `change` rearranges coordinates, as a composition or a divide does.
TensorState transformed(TensorState view, const LayoutChange& change);
/// With `own`, the coordinate picks this thread's share of a partition.
TensorState sliced(TensorState view, const IntTuple& coordinate, bool own = false);
/// The same elements of shared or register memory, which now has one axis, of `capacity` elements.
TensorState flattened(TensorState view, const Offsets& offsets, int64_t capacity);

/// An axis along which positions are offsets.
Axis flat_axis(int64_t capacity);
/// How many elements the allocation of a shared or register tensor spans.
int64_t capacity_of(const TensorState& view);

}  // namespace kiln::detail
