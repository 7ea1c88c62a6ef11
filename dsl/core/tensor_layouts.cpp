#include "dsl/core/tensor_layouts.h"

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/trace/integer.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

template <Layout (*operation)(const Layout&, const Tiler&)>
Tensor with_tiler(const Tensor& tensor, const Tiler& tiler) {
  Trace::at(tiler.where);
  return make_view(
      transformed(tensor.state(), [&](const Layout& layout) { return operation(layout, tiler); }));
}

/// Those of `modes` for which `projection` has no `_`.
template <class Modes>
auto projected(const Modes& modes, const IntTuple& projection) {
  std::vector<typename Modes::value_type> kept;
  if (projection.rank() > 0 && std::ssize(modes) != projection.rank())
    reject("the projection {} needs {} modes", to_string(projection), modes.size());
  for (auto [i, mode] : llvm::enumerate(modes))
    if (projection.rank() == 0 || !projection[static_cast<int>(i)].is_wildcard())
      kept.push_back(mode);
  return kept;
}

/// Only global memory has edges to stop a coordinate that is past its mode.
void check_inside(const IntTuple& coordinate, const IntTuple& shape, const Tensor& tensor) {
  if (coordinate.is_tuple()) {
    for (auto [part, extent] : llvm::zip(coordinate.modes(), shape.modes()))
      check_inside(part, extent, tensor);
    return;
  }
  const Int size = shape.product();
  if (!coordinate.is_wildcard() && coordinate.value().is_constant() && size.is_constant() &&
      coordinate.value() >= size)
    reject("coordinate {} is past its mode of {}", to_string(coordinate), to_string(tensor));
}

}  // namespace

Layout Tensor::layout(Location where) const {
  Trace::at(where);
  return public_layout(state());
}

Pointer Tensor::data() const { return {*this}; }

Tensor Tensor::operator()(const Coordinate& coordinate) const {
  Trace::at(coordinate.where);
  if (!state().is_global() && state().memory != Memory::none)
    check_inside(coordinate, state().layout.shape(), *this);
  return make_view(sliced(state(), coordinate));
}

IntTuple by_argument::shape_of(const Tensor& tensor) {
  const TensorState& view = tensor.state();
  return (view.offsets ? view.offsets->layout : view.layout).shape();
}

Tensor by_argument::flatten(const Tensor& tensor, Location where) {
  Trace::at(where);
  return make_view(transformed(tensor.state(), [](const Layout& l) { return flatten(l); }));
}

void by_argument::fill(const Tensor& tensor, const Operand& value) { store(tensor, value); }

Tensor make_identity_tensor(const IntTuple& shape, Location where) {
  TensorState view{.dtype = Trace::at(where).options.index_type,
                   .memory = Memory::none,
                   .layout = make_identity_layout(shape)};
  for (const IntTuple& mode : shape.modes())
    view.axes.push_back(Axis::whole(mode.product(), {}, static_cast<int>(view.axes.size())));
  return make_view(view);
}

IntTuple coordinate(const Tensor& identity, Location where) {
  Trace::at(where);
  if (identity.state().memory != Memory::none || identity.state().is_indexed())
    reject("{} is no identity tensor", describe(identity));
  std::vector<IntTuple> position;
  for (const Axis& axis : resolve(identity.state(), {}).axes) position.emplace_back(axis.origin);
  return IntTuple::of(position);
}

Value elem_less(const IntTuple& coordinate, const IntTuple& shape, Location where) {
  Trace::at(where);
  if (coordinate.rank() != shape.rank())
    reject("elem_less: {} and {} differ in rank", to_string(coordinate), to_string(shape));
  Value less = true;
  for (auto [part, extent] : llvm::zip(coordinate.modes(), shape.modes()))
    less = less &&
           (part.is_tuple() ? elem_less(part, extent) : Value(part.value()) < extent.product());
  return less;
}

Tensor composition(const Tensor& tensor, const Tiler& tiler) {
  return with_tiler<composition>(tensor, tiler);
}
Tensor logical_divide(const Tensor& tensor, const Tiler& tiler) {
  return with_tiler<logical_divide>(tensor, tiler);
}
Tensor zipped_divide(const Tensor& tensor, const Tiler& tiler) {
  return with_tiler<zipped_divide>(tensor, tiler);
}
Tensor tiled_divide(const Tensor& tensor, const Tiler& tiler) {
  return with_tiler<tiled_divide>(tensor, tiler);
}
Tensor flat_divide(const Tensor& tensor, const Tiler& tiler) {
  return with_tiler<flat_divide>(tensor, tiler);
}

Tensor coalesce(const Tensor& tensor, const IntTuple& profile, Location where) {
  Trace::at(where);
  return make_view(
      transformed(tensor.state(), [&](const Layout& l) { return coalesce(l, profile); }));
}

Tensor group_modes(const Tensor& tensor, int begin, int end, Location where) {
  Trace::at(where);
  return make_view(
      transformed(tensor.state(), [&](const Layout& l) { return group_modes(l, begin, end); }));
}

Tensor domain_offset(const IntTuple& coordinate, const Tensor& tensor, Location where) {
  Trace::at(where);
  const TensorState& old = tensor.state();
  TensorState view = sliced(old, coordinate);
  view.layout = old.layout;
  view.offsets.reset();
  view.partition.reset();
  view.overhangs = !view.is_global();
  return make_view(view);
}

Tensor local_tile(const Tensor& tensor, const Tiler& tiler, const IntTuple& coordinate,
                  const IntTuple& projection) {
  Trace::at(tiler.where);
  if (projection.rank() > 0)
    return local_tile(tensor, Tiler::by_mode(projected(tiler.modes(), projection)),
                      IntTuple::of(projected(coordinate.modes(), projection)));
  const Tensor tiles = zipped_divide(tensor, tiler);
  return tiles(pick_tile(shape(tiles), coordinate));
}

Tensor local_partition(const Tensor& tensor, const Layout& threads, const Operand& index,
                       const IntTuple& projection) {
  Trace::at(index.where);
  const IntTuple extents = product_each(threads.shape()),
                 kept = IntTuple::of(projected(extents.modes(), projection));
  check_fit(shape(tensor), kept, "the thread layout " + to_string(threads));
  if (right_inverse(threads).size() != threads.size()) {
    const Tensor tiles = zipped_divide(tensor, kept);
    const IntTuple place = coordinate_of(threads, index);
    return tiles(
        pick_from_each_tile(shape(tiles), IntTuple::of(projected(place.modes(), projection))));
  }
  // Each thread is somewhere in the tile, so this is a partition of the role's like any other.
  const auto divide = [&](const Layout& layout) {
    const Layout tiles = zipped_divide(layout, kept);
    std::vector<Layout> by_mode;
    for (int mode = 0, next = 0; mode < extents.rank(); ++mode)
      by_mode.push_back(projection.rank() > 0 && projection[mode].is_wildcard()
                            ? Layout(extents[mode], 0)
                            : tiles.mode(0).mode(next++));
    return Layout::of({composition(Layout::of(by_mode), right_inverse(threads)), tiles.mode(1)});
  };
  return partitioned(tensor, divide, index, kept.rank());
}

}  // namespace kiln
