#include "compiler/layout/algebra.h"

#include <algorithm>

#include "compiler/layout/checked.h"

namespace kiln {
namespace {

using detail::checked_add;
using detail::checked_mul;
using Leaf = Layout::Leaf;
using Leaves = std::vector<Leaf>;

int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

/// Puts the operation and its operands in front of any error from `compute`.
template <class Compute, class... Operands>
auto explained(const char* operation, Compute compute, const Operands&... operands) {
  try {
    return compute();
  } catch (const Error& error) {
    std::string list;
    ((list += (list.empty() ? "" : ", ") + to_string(operands)), ...);
    throw Error(operation + ("(" + list + "): ") + error.what());
  }
}

bool continues(Leaf first, Leaf second) {
  return static_cast<__int128_t>(first.extent) * first.stride == second.stride;
}

Leaves merged(const Leaves& leaves) {
  Leaves result;
  for (const Leaf leaf : leaves) {
    if (leaf.extent == 1) continue;
    if (!result.empty() && continues(result.back(), leaf))
      result.back().extent = checked_mul(result.back().extent, leaf.extent);
    else
      result.push_back(leaf);
  }
  return result;
}

/// Like `merged`, but also the same function past the layout's size, where the last leaf runs on.
Leaves merged_unbounded(const Layout& layout) {
  Leaves leaves = layout.leaves();
  if (leaves.empty()) leaves.emplace_back();
  leaves.back().extent = std::max<int64_t>(leaves.back().extent, 2);
  return merged(leaves);
}

/// Takes `b.extent` steps of `b.stride` through the leaves of `a`.
Layout compose_leaf(const Leaves& a, Leaf b) {
  if (b.stride == 0) return {b.extent, 0};
  Leaves result;
  auto [count, step] = b;
  for (const auto [extent, stride] : std::span(a).first(a.size() - 1)) {
    const int64_t fit = divide_up(extent, step);
    // A step that does not divide the extent is exact only while it stays inside this leaf.
    if (step % extent != 0 && (step > extent || (extent % step != 0 && count > fit)))
      throw Error("stride " + std::to_string(step) + " and extent " + std::to_string(extent) +
                  " do not divide each other");
    if (const int64_t taken = std::min(fit, count); taken > 1) {
      if (count % taken != 0)
        throw Error(std::to_string(count) + " elements do not split into runs of " +
                    std::to_string(taken));
      result.push_back({taken, checked_mul(step, stride)});
      count /= taken;
    }
    step = divide_up(step, extent);
  }
  if (count > 1 || result.empty()) result.push_back({count, checked_mul(step, a.back().stride)});
  return Layout::from_leaves(result);
}

Layout compose_leaves(const Leaves& a, const Layout& b) {
  if (b.depth() == 0) return compose_leaf(a, b.leaves()[0]);
  std::vector<Layout> modes = b.modes();
  for (Layout& mode : modes) mode = compose_leaves(a, mode);
  return Layout::of(modes);
}

Layout compose(const Layout& a, const Layout& b) { return compose_leaves(merged_unbounded(a), b); }

Layout complement_in(const Layout& layout, const IntTuple& size) {
  Leaves leaves = filter(layout).leaves(), gaps;
  std::ranges::sort(leaves, {}, &Leaf::stride);
  int64_t covered = 1;
  for (const auto [extent, stride] : leaves) {
    if (stride == 0) continue;
    if (stride < covered)
      throw Error(to_string(layout) + " has no complement, as its modes overlap or interleave");
    gaps.push_back({stride / covered, covered});
    covered = checked_mul(stride, extent);
  }
  // Rounding up leaf by leaf keeps the result composable with a layout of this shape.
  int64_t copies = 1, divisor = covered;
  for (const int64_t extent : size.leaves()) {
    if (extent < 1) throw Error("the size must be positive");
    copies = checked_mul(copies, divide_up(extent, divisor));
    divisor = divide_up(divisor, extent);
  }
  gaps.push_back({copies, covered});
  return Layout::from_leaves(merged(gaps));
}

Layout divide(const Layout& layout, const Layout& tile) {
  return compose(layout, Layout::of({tile, complement_in(tile, coalesce(layout).shape())}));
}

Layout multiply(const Layout& block, const Layout& copies) {
  const Layout free = complement_in(block, checked_mul(block.size(), copies.cosize()));
  return Layout::of({block, compose(free, copies)});
}

enum class Unmatched { keep, drop };

Layout apply_tiler(const Layout& layout, const Tiler& tiler,
                   Layout (*operation)(const Layout&, const Layout&), Unmatched unmatched) {
  if (tiler.layout()) return operation(layout, *tiler.layout());
  const size_t count = tiler.modes().size();
  if (count == 0) return layout;
  std::vector<Layout> modes = layout.modes();
  if (count > modes.size())
    throw Error("the tiler " + to_string(tiler) + " has more modes than " + to_string(layout));
  if (unmatched == Unmatched::drop) modes.resize(count);
  for (size_t i = 0; i < count; ++i)
    modes[i] = apply_tiler(modes[i], tiler.modes()[i], operation, unmatched);
  return Layout::of(modes);
}

/// Gathers the first halves of the pairs that `tiler` made into one mode, and all else in another.
Layout unzip(const Layout& pairs, const Tiler& tiler) {
  if (tiler.modes().empty()) {
    if (pairs.rank() != 2)
      throw Error("`_` leaves " + to_string(pairs) + ", which is not a (tile, rest) pair");
    return pairs;
  }
  std::vector<Layout> tiles, rests = pairs.modes();
  for (size_t i = 0; i < tiler.modes().size(); ++i) {
    const Layout pair = unzip(rests[i], tiler.modes()[i]);
    tiles.push_back(pair.mode(0));
    rests[i] = pair.mode(1);
  }
  return Layout::of({Layout::of(tiles), Layout::of(rests)});
}

/// The coordinate that keeps each mode of `shape` as a mode of its own.
IntTuple each_mode(const IntTuple& shape) {
  if (shape.rank() == 1) return IntTuple::wildcard();
  return IntTuple::of(std::vector(shape.rank(), IntTuple::wildcard()));
}

Layout unpack_second(const Layout& pair) {
  return slice(pair, {IntTuple::wildcard(), each_mode(pair.shape()[1])}).layout;
}

Layout unpack_both(const Layout& pair) {
  return slice(pair, {each_mode(pair.shape()[0]), each_mode(pair.shape()[1])}).layout;
}

IntTuple padded_coordinate(const IntTuple& coordinate, int rank) {
  if (!coordinate.is_tuple() || coordinate.rank() >= rank) return coordinate;
  std::vector<IntTuple> modes(coordinate.modes().begin(), coordinate.modes().end());
  modes.resize(rank, IntTuple::wildcard());
  return IntTuple::of(std::move(modes));
}

Layout padded(const Layout& layout, int rank) {
  if (layout.rank() == rank) return layout;
  std::vector<Layout> modes = layout.modes();
  modes.resize(rank);
  return Layout::of(modes);
}

/// The product of two layouts padded to one rank, paired up mode by mode.
Layout paired_product(const Layout& block, const Layout& copies, bool block_first) {
  const int rank = std::max(block.rank(), copies.rank());
  // As tuples, a rank-1 operand keeps its one mode even if the composition splits it.
  const Layout product =
      multiply(Layout::of(padded(block, rank).modes()), Layout::of(padded(copies, rank).modes()));
  const Layout first = product.mode(block_first ? 0 : 1),
               second = product.mode(block_first ? 1 : 0);
  std::vector<Layout> modes;
  for (int i = 0; i < rank; ++i) modes.push_back(Layout::of({first.mode(i), second.mode(i)}));
  return Layout::of(modes);
}

/// A leaf, and how far the layout's integer coordinate moves for one step along it.
struct PlacedLeaf : Leaf {
  int64_t position = 0;
};

std::vector<PlacedLeaf> leaves_by_stride(const Layout& layout) {
  std::vector<PlacedLeaf> leaves;
  int64_t position = 1;
  for (const Leaf leaf : merged(layout.leaves())) {
    if (leaf.stride != 0) leaves.push_back({leaf, position});
    position *= leaf.extent;
  }
  std::ranges::sort(leaves, {}, [](const auto& l) { return std::pair(l.stride, l.position); });
  return leaves;
}

void slice_into(const Layout& layout, const IntTuple& coordinate, std::vector<Layout>& kept,
                int64_t& offset) {
  if (coordinate.is_wildcard()) return kept.push_back(layout);
  if (!coordinate.is_tuple()) {
    offset = checked_add(offset, layout(coordinate));
    return;
  }
  if (layout.depth() == 0 || layout.rank() != coordinate.rank())
    throw Error("coordinate " + to_string(coordinate) + " does not match shape " +
                to_string(layout.shape()));
  for (int i = 0; i < layout.rank(); ++i) slice_into(layout.mode(i), coordinate[i], kept, offset);
}

/// The integer coordinate in `mode` whose digits, times their strides, are those of `offset`.
int64_t coordinate_of(const Layout& mode, int64_t offset) {
  int64_t coordinate = 0, position = 1;
  for (const auto [extent, stride] : mode.leaves()) {
    if (stride != 0) coordinate += offset / stride % extent * position;
    position *= extent;
  }
  return coordinate;
}

}  // namespace

Tiler::Tiler(const IntTuple& extents) {
  if (extents.is_tuple())
    modes_.assign(extents.modes().begin(), extents.modes().end());
  else if (!extents.is_wildcard())
    layout_ = Layout(extents, 1);
}

Tiler Tiler::by_mode(std::vector<Tiler> modes) {
  Tiler tiler;
  tiler.modes_ = std::move(modes);
  return tiler;
}

std::string to_string(const Tiler& tiler) {
  if (tiler.layout()) return to_string(*tiler.layout());
  if (tiler.modes().empty()) return "_";
  std::string text;
  for (const Tiler& mode : tiler.modes()) text += (text.empty() ? "[" : ",") + to_string(mode);
  return text + "]";
}

std::string to_string(const OffsetLayout& part) {
  return to_string(part.layout) + " + " + std::to_string(part.offset);
}

Layout coalesce(const Layout& layout) { return Layout::from_leaves(merged(layout.leaves())); }

Layout coalesce(const Layout& layout, const IntTuple& profile) {
  if (!profile.is_tuple()) return coalesce(layout);
  if (profile.rank() > layout.rank())
    throw Error("coalesce: the profile " + to_string(profile) + " has more modes than " +
                to_string(layout));
  std::vector<Layout> modes = layout.modes();
  for (int i = 0; i < profile.rank(); ++i) modes[i] = coalesce(modes[i], profile[i]);
  return Layout::of(modes);
}

Layout filter(const Layout& layout) {
  Leaves leaves = layout.leaves();
  std::erase_if(leaves, [](Leaf leaf) { return leaf.stride == 0; });
  return Layout::from_leaves(merged(leaves));
}

Layout composition(const Layout& a, const Tiler& b) {
  return explained(
      "composition", [&] { return apply_tiler(a, b, compose, Unmatched::drop); }, a, b);
}

Layout complement(const Layout& layout, const IntTuple& size) {
  return explained("complement", [&] { return complement_in(layout, size); }, layout, size);
}

Layout complement(const Layout& layout) { return complement_in(layout, layout.cosize()); }

Layout right_inverse(const Layout& layout) {
  Leaves inverse;
  int64_t reached = 1;
  for (const PlacedLeaf& leaf : leaves_by_stride(layout)) {
    if (leaf.stride != reached) continue;
    inverse.push_back({leaf.extent, leaf.position});
    reached *= leaf.extent;
  }
  return Layout::from_leaves(merged(inverse));
}

Layout left_inverse(const Layout& layout) {
  Leaves inverse;
  PlacedLeaf previous{{.extent = 1, .stride = 1}, 0};
  for (const PlacedLeaf& leaf : leaves_by_stride(layout)) {
    if (leaf.stride % previous.stride != 0)
      throw Error("left_inverse(" + to_string(layout) + "): stride " +
                  std::to_string(previous.stride) + " does not divide stride " +
                  std::to_string(leaf.stride));
    inverse.push_back({leaf.stride / previous.stride, previous.position});
    previous = leaf;
  }
  if (inverse.empty()) return {layout.size(), 0};
  inverse.push_back({previous.extent, previous.position});
  return Layout::from_leaves(merged(inverse));
}

Layout logical_divide(const Layout& layout, const Tiler& tiler) {
  return explained(
      "logical_divide", [&] { return apply_tiler(layout, tiler, divide, Unmatched::keep); }, layout,
      tiler);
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
  return explained(
      "logical_product", [&] { return apply_tiler(block, tiler, multiply, Unmatched::keep); },
      block, tiler);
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
    const int rank = shape.rank();
    if (block.rank() > rank) throw Error("the shape has fewer modes than the block");
    if (order.rank() != 0 && order.rank() != rank)
      throw Error("the order " + to_string(order) + " needs one integer for each mode");
    std::vector<int64_t> counts(rank), strides(rank, 1);
    for (int i = 0; i < rank; ++i) {
      const int64_t extent = i < block.rank() ? block.shape()[i].size() : 1;
      if (shape[i].size() % extent != 0)
        throw Error("extent " + std::to_string(extent) + " does not divide " + to_string(shape[i]));
      counts[i] = shape[i].size() / extent;
    }
    const auto place = [&](int mode) { return order.rank() == 0 ? mode : order[mode].value(); };
    for (int i = 0; i < rank; ++i)
      for (int j = 0; j < rank; ++j)
        if (place(j) < place(i)) strides[i] = checked_mul(strides[i], counts[j]);
    for (int i = 0; i < rank; ++i)
      if (counts[i] == 1) strides[i] = 0;
    return paired_product(block, Layout(IntTuple::of(counts), IntTuple::of(strides)), true);
  };
  return explained("tile_to_shape", compute, block, shape);
}

OffsetLayout slice(const Layout& layout, const IntTuple& coordinate) {
  if (coordinate.is_wildcard()) return {layout, 0};
  std::vector<Layout> kept;
  int64_t offset = 0;
  slice_into(layout, coordinate, kept, offset);
  return {Layout::of(kept), offset};
}

OffsetLayout local_tile(const Layout& layout, const Tiler& tiler, const IntTuple& coordinate) {
  const Layout tiles = zipped_divide(layout, tiler);
  return slice(
      tiles, {each_mode(tiles.shape()[0]), padded_coordinate(coordinate, tiles.shape()[1].rank())});
}

OffsetLayout local_partition(const Layout& layout, const Layout& threads, int64_t index) {
  if (index < 0) throw Error("local_partition: thread " + std::to_string(index) + " is negative");
  std::vector<int64_t> extents, coordinate;
  for (const Layout& mode : threads.modes()) {
    extents.push_back(mode.size());
    coordinate.push_back(coordinate_of(mode, index));
  }
  const Layout tiles = zipped_divide(layout, IntTuple::of(extents));
  return slice(tiles, {IntTuple::of(coordinate), each_mode(tiles.shape()[1])});
}

}  // namespace kiln
