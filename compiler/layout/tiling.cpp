// The operations that are made of the primitives: divides, products and slices.

#include <algorithm>
#include <utility>

#include "compiler/layout/explained.h"

namespace kiln {
namespace {

using namespace detail;

Layout multiply(const Layout& block, const Layout& copies) {
  const Layout free = complement_in(block, block.shape().product() * copies.span());
  return Layout::of({block, compose(free, copies)});
}

using Operation = Layout (*)(const Layout&, const Layout&);

/// Composition drops the modes that a short tiler misses, and the others keep them.
Layout by_mode(const Layout& layout, const Tiler& tiler, Operation operation) {
  if (tiler.layout()) return operation(layout, *tiler.layout());
  const size_t count = tiler.modes().size();
  if (count == 0) return layout;
  std::vector<Layout> modes = layout.modes();
  if (count > modes.size())
    throw LayoutError("the tiler " + to_string(tiler) + " has more modes than " +
                      to_string(layout));
  if (operation == compose) modes.resize(count);
  for (size_t i = 0; i < count; ++i) modes[i] = by_mode(modes[i], tiler.modes()[i], operation);
  return Layout::of(modes);
}

Layout apply_tiler(const char* name, const Layout& layout, const Tiler& tiler,
                   Operation operation) {
  const auto compute = [&] { return by_mode(layout.plain(), tiler, operation); };
  return keeping_swizzle(layout, explained(name, compute, layout, tiler));
}

/// Gathers the first halves of the pairs that `tiler` made into one mode, and all else in another.
Layout unzip(const Layout& pairs, const Tiler& tiler) {
  if (tiler.modes().empty()) {
    if (pairs.rank() != 2)
      throw LayoutError("`_` leaves " + to_string(pairs) + ", which is not a (tile, rest) pair");
    return pairs;
  }
  std::vector<Layout> tiles, rests = pairs.plain().modes();
  for (size_t i = 0; i < tiler.modes().size(); ++i) {
    const Layout pair = unzip(rests[i], tiler.modes()[i]);
    tiles.push_back(pair.mode(0));
    rests[i] = pair.mode(1);
  }
  return keeping_swizzle(pairs, Layout::of({Layout::of(tiles), Layout::of(rests)}));
}

/// The coordinate that keeps each mode of `shape` as a mode of its own.
IntTuple each_mode(const IntTuple& shape) {
  return shape.rank() == 1 ? IntTuple(_) : IntTuple::of(std::vector<IntTuple>(shape.rank(), _));
}

Layout unpack_second(const Layout& pair) {
  return slice(pair, {_, each_mode(pair.shape()[1])}).layout;
}

Layout unpack_both(const Layout& pair) {
  return slice(pair, {each_mode(pair.shape()[0]), each_mode(pair.shape()[1])}).layout;
}

/// The product of two layouts padded to one rank, paired up mode by mode.
Layout paired_product(const Layout& block, const Layout& copies, bool block_first) {
  const int rank = std::max(block.rank(), copies.rank());
  // As tuples, a rank-1 operand keeps its one mode even if the composition splits it.
  const auto padded = [&](std::vector<Layout> modes) {
    modes.resize(rank);
    return Layout::of(modes);
  };
  const Layout product = multiply(padded(block.plain().modes()), padded(copies.modes()));
  const Layout first = product.mode(block_first ? 0 : 1),
               second = product.mode(block_first ? 1 : 0);
  std::vector<Layout> modes;
  for (int i = 0; i < rank; ++i) modes.push_back(Layout::of({first.mode(i), second.mode(i)}));
  return keeping_swizzle(block, Layout::of(modes));
}

void keep_modes(const Layout& layout, const IntTuple& coordinate, std::vector<Layout>& kept) {
  if (coordinate.is_wildcard()) return kept.push_back(layout);
  if (!coordinate.is_tuple()) return;
  if (layout.depth() == 0 || layout.rank() != coordinate.rank())
    throw LayoutError("coordinate " + to_string(coordinate) + " does not match shape " +
                      to_string(layout.shape()));
  for (int i = 0; i < layout.rank(); ++i) keep_modes(layout.mode(i), coordinate[i], kept);
}

/// Calls `visit` with each leaf of `order`, and the part of `shape` that it stands for.
Layout map_ordered(const IntTuple& shape, const IntTuple& order,
                   const std::function<Layout(const IntTuple&, int64_t)>& visit) {
  if (!order.is_tuple()) return visit(shape, order.value());
  if (order.rank() != shape.rank())
    throw LayoutError("the order " + to_string(order) + " needs one integer for each mode");
  std::vector<Layout> modes;
  for (int i = 0; i < order.rank(); ++i) modes.push_back(map_ordered(shape[i], order[i], visit));
  return Layout::of(modes);
}

Layout scaled(const Layout& layout, const Int& factor) {
  return layout.map([&](const Layout::Leaf& l) { return Layout(l.extent, l.stride * factor); });
}

}  // namespace

Tiler::Tiler(Layout layout, Where at) : where(at), layout_(std::move(layout)) {
  if (layout_->is_swizzled())
    throw LayoutError(to_string(*layout_) + " is swizzled, so it cannot be the right side", at);
}

Tiler::Tiler(std::initializer_list<Tiler> modes, Where at) : where(at), modes_(modes) {}

Tiler::Tiler(const IntTuple& extents, Where at) : where(at) {
  if (extents.is_tuple())
    modes_.assign(extents.modes().begin(), extents.modes().end());
  else if (!extents.is_wildcard())
    layout_ = Layout(extents, 1, at);
}

Tiler Tiler::by_mode(std::vector<Tiler> modes) {
  Tiler tiler;
  tiler.modes_ = std::move(modes);
  return tiler;
}

IntTuple Tiler::shape() const {
  if (modes_.empty()) return layout_ ? layout_->shape() : IntTuple(_);
  std::vector<IntTuple> shapes;
  for (const Tiler& mode : modes_) shapes.push_back(mode.shape());
  return IntTuple::of(std::move(shapes));
}

std::string to_string(const Tiler& tiler) {
  if (tiler.layout()) return to_string(*tiler.layout());
  if (tiler.modes().empty()) return "_";
  std::string text;
  for (const Tiler& mode : tiler.modes()) text += (text.empty() ? "[" : ",") + to_string(mode);
  return text + "]";
}

std::string to_string(const OffsetLayout& part) {
  return to_string(part.layout) + " + " + to_string(part.offset);
}

Layout composition(const Layout& a, const Tiler& b) {
  return apply_tiler("composition", a, b, compose);
}

Layout logical_divide(const Layout& layout, const Tiler& tiler) {
  return apply_tiler("logical_divide", layout, tiler, detail::divide);
}
Layout zipped_divide(const Layout& layout, const Tiler& tiler) {
  return unzip(logical_divide(layout, tiler), tiler);
}
Layout tiled_divide(const Layout& layout, const Tiler& tiler) {
  return unpack_second(zipped_divide(layout, tiler));
}
Layout flat_divide(const Layout& layout, const Tiler& tiler) {
  return unpack_both(zipped_divide(layout, tiler));
}

Layout logical_product(const Layout& block, const Tiler& tiler) {
  return apply_tiler("logical_product", block, tiler, multiply);
}
Layout zipped_product(const Layout& block, const Tiler& tiler) {
  return unzip(logical_product(block, tiler), tiler);
}
Layout tiled_product(const Layout& block, const Tiler& tiler) {
  return unpack_second(zipped_product(block, tiler));
}
Layout flat_product(const Layout& block, const Tiler& tiler) {
  return unpack_both(zipped_product(block, tiler));
}

Layout blocked_product(const Layout& block, const Layout& copies) {
  return explained(
      "blocked_product", [&] { return paired_product(block, copies, true); }, block, copies);
}

Layout raked_product(const Layout& block, const Layout& copies) {
  return explained(
      "raked_product", [&] { return paired_product(block, copies, false); }, block, copies);
}

Layout tile_to_shape(const Layout& block, const IntTuple& shape, const IntTuple& order) {
  const auto compute = [&] {
    if (block.rank() > shape.rank()) throw LayoutError("the shape has fewer modes than the block");
    std::vector<IntTuple> counts;
    for (int i = 0; i < shape.rank(); ++i) {
      const Int extent = i < block.rank() ? block.shape()[i].product() : Int(1),
                whole = shape[i].product();
      insist(is_equal(whole % radix(extent), 0), [&] {
        return "extent " + to_string(extent) + " does not divide " + to_string(shape[i]);
      });
      counts.emplace_back(whole / radix(extent));
    }
    const Layout copies = make_ordered_layout(IntTuple::of(counts), order.rank() ? order : 0);
    return paired_product(block, copies, true);
  };
  return explained("tile_to_shape", compute, block, shape);
}

Layout make_ordered_layout(const IntTuple& shape, const IntTuple& order) {
  std::vector<std::pair<int64_t, Int>> sizes;
  map_ordered(shape, order, [&](const IntTuple& part, int64_t place) {
    sizes.emplace_back(place, part.product());
    return Layout();
  });
  return map_ordered(shape, order, [&](const IntTuple& part, int64_t place) {
    Int stride = 1;
    for (const auto& [other, size] : sizes)
      if (other < place) stride = stride * size;
    return scaled(Layout::column_major(part), stride);
  });
}

Layout make_identity_layout(const IntTuple& shape) {
  std::vector<Layout> modes;
  for (const IntTuple& mode : shape.modes()) {
    // An extent of 1 keeps its stride, since a tile may reach past it.
    Int step = Int(1).along(static_cast<int>(modes.size()));
    modes.push_back(Layout(mode, mode).map([&](const Layout::Leaf& leaf) {
      return Layout(leaf.extent, std::exchange(step, step * leaf.extent));
    }));
  }
  return shape.is_tuple() ? Layout::of(modes) : modes[0];
}

Layout group_modes(const Layout& layout, int begin, int end) {
  if (begin < 0 || begin >= end || end > layout.rank())
    throw LayoutError("group_modes: " + to_string(layout) + " has no modes from " +
                      std::to_string(begin) + " up to " + std::to_string(end));
  std::vector<Layout> modes = layout.plain().modes();
  modes[begin] = Layout::of({modes.begin() + begin, modes.begin() + end});
  modes.erase(modes.begin() + begin + 1, modes.begin() + end);
  return keeping_swizzle(layout, Layout::of(modes));
}

IntTuple product_each(const IntTuple& shape) {
  std::vector<IntTuple> sizes;
  for (const IntTuple& mode : shape.modes()) sizes.emplace_back(mode.product());
  return IntTuple::of(std::move(sizes));
}

IntTuple idx2crd(const Int& index, const IntTuple& shape) {
  if (!shape.is_tuple()) return index;
  std::vector<IntTuple> coordinate;
  Int rest = index;
  for (const IntTuple& mode : shape.modes()) {
    const Int extent = radix(mode.product());
    coordinate.push_back(idx2crd(&mode == &shape.modes().back() ? rest : rest % extent, mode));
    rest = rest / extent;
  }
  return IntTuple::of(std::move(coordinate));
}

Layout detail::kept_modes(const Layout& layout, const IntTuple& coordinate) {
  if (coordinate.is_wildcard()) return layout;
  std::vector<Layout> kept;
  keep_modes(layout, coordinate, kept);
  return Layout::of(kept);
}

IntTuple detail::pick_tile(const IntTuple& tiles, const IntTuple& coordinate) {
  if (!coordinate.is_tuple()) return {each_mode(tiles[0]), coordinate};
  std::vector<IntTuple> modes(coordinate.modes().begin(), coordinate.modes().end());
  modes.resize(std::max(coordinate.rank(), tiles[1].rank()), _);
  return {each_mode(tiles[0]), IntTuple::of(std::move(modes))};
}

IntTuple detail::pick_from_each_tile(const IntTuple& tiles, const IntTuple& coordinate) {
  return {coordinate, each_mode(tiles[1])};
}

IntTuple detail::coordinate_of(const Layout& layout, const Int& offset) {
  if (offset.is_constant() && offset < 0)
    throw LayoutError("thread " + to_string(offset) + " is negative");
  if (layout.is_swizzled()) throw LayoutError("a layout of threads cannot be swizzled");
  std::vector<IntTuple> coordinate;
  for (const Layout& mode : layout.modes()) {
    Int sum = 0, position = 1;
    for (const auto& [extent, stride] : mode.leaves()) {
      if (!stride.is(0)) sum = sum + offset / radix(stride) % radix(extent) * position;
      position = position * extent;
    }
    coordinate.emplace_back(sum);
  }
  return IntTuple::of(std::move(coordinate));
}

OffsetLayout slice(const Layout& layout, const IntTuple& coordinate) {
  const Layout plain = layout.plain(), kept = kept_modes(plain, coordinate);
  if (!layout.is_swizzled()) return {kept, plain(coordinate)};
  return {kept.swizzled(layout.swizzle(), layout.offset() + plain(coordinate)), 0};
}

Layout Layout::sliced(const IntTuple& coordinate) const { return slice(*this, coordinate).layout; }

OffsetLayout local_tile(const Layout& layout, const Tiler& tiler, const IntTuple& coordinate) {
  const Layout tiles = zipped_divide(layout, tiler);
  return slice(tiles, pick_tile(tiles.shape(), coordinate));
}

OffsetLayout local_partition(const Layout& layout, const Layout& threads, const Int& index) {
  const Layout tiles = zipped_divide(layout, product_each(threads.shape()));
  return slice(tiles, pick_from_each_tile(tiles.shape(), coordinate_of(threads, index)));
}

}  // namespace kiln
