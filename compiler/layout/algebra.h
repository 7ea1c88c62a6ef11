#pragma once

#include <optional>

#include "layout.h"

// CuTe's operations on layouts. The algebra is not closed: where no layout is the answer, an
// operation throws `LayoutError` with its operands. Where that depends on run-time leaves, the
// call is checked. Operations that only rearrange coordinates keep their first operand's swizzle.
namespace kiln {

/// The right side of a composition, divide or product: a layout for the whole left side, or in
/// braces one tiler for each mode. An integer n stands for n:1, and `_` leaves its mode alone.
class KILN_API Tiler {
 public:
  using Where = std::source_location;

  Tiler(Layout layout, Where at = Where::current());
  Tiler(const detail::IntLike auto& extent, Where at = Where::current())
      : Tiler(Layout(extent, 1, at), at) {}
  Tiler(const IntTuple& extents, Where at = Where::current());
  template <detail::IntLike T>
  Tiler(const std::vector<T>& extents, Where at = Where::current())
      : Tiler(IntTuple(extents), at) {}
  Tiler(std::same_as<detail::Nothing> auto) {}
  Tiler(std::initializer_list<Tiler> modes, Where at = Where::current());
  static Tiler by_mode(std::vector<Tiler> modes);

  const std::optional<Layout>& layout() const { return layout_; }
  /// Empty for a layout and for `_`.
  const std::vector<Tiler>& modes() const { return modes_; }
  /// The extents of one tile.
  IntTuple shape() const;

  Where where;  ///< The author's line, for errors.

 private:
  Tiler() = default;

  std::optional<Layout> layout_;
  std::vector<Tiler> modes_;
};

/// Part of a layout, and where it starts.
struct OffsetLayout {
  Layout layout;
  Int offset;
};

KILN_API std::string to_string(const Tiler& tiler);
KILN_API std::string to_string(const OffsetLayout& part);

/// The same function of an integer, in the fewest leaves.
KILN_API Layout coalesce(const Layout& layout);
/// Coalesces each mode that is a leaf of `profile`.
KILN_API Layout coalesce(const Layout& layout, const IntTuple& profile);
/// Drops the leaves of stride 0, and coalesces.
KILN_API Layout filter(const Layout& layout);

/// R with R(c) = a(b(c)), nested like b. Modes of `a` that a short tiler misses are dropped.
KILN_API Layout composition(const Layout& a, const Tiler& b);
inline Layout composition(const Swizzle& a, const Layout& b) { return b.swizzled(a); }
/// The increasing layout whose offsets, added to `layout`'s, reach at least `size`.
KILN_API Layout complement(const Layout& layout, const IntTuple& size);
KILN_API Layout complement(const Layout& layout);
/// The longest R with layout(R(i)) = i.
KILN_API Layout right_inverse(const Layout& layout);
/// R with layout(R(layout(i))) = layout(i). Each stride must divide the next larger one.
KILN_API Layout left_inverse(const Layout& layout);

// Each divide splits a mode into a tile and the rest, which counts tiles and rounds up. With a
// tiler [M,N] and a further mode L, they differ only in grouping.
/// ((TileM,RestM),(TileN,RestN),L)
KILN_API Layout logical_divide(const Layout& layout, const Tiler& tiler);
/// ((TileM,TileN),(RestM,RestN,L))
KILN_API Layout zipped_divide(const Layout& layout, const Tiler& tiler);
/// ((TileM,TileN),RestM,RestN,L)
KILN_API Layout tiled_divide(const Layout& layout, const Tiler& tiler);
/// (TileM,TileN,RestM,RestN,L)
KILN_API Layout flat_divide(const Layout& layout, const Tiler& tiler);

/// (block, its copies as `tiler` arranges them). The next three regroup it as the divides do.
KILN_API Layout logical_product(const Layout& block, const Tiler& tiler);
KILN_API Layout zipped_product(const Layout& block, const Tiler& tiler);
KILN_API Layout tiled_product(const Layout& block, const Tiler& tiler);
KILN_API Layout flat_product(const Layout& block, const Tiler& tiler);
/// Each mode is (block, copies): blocks lie side by side.
KILN_API Layout blocked_product(const Layout& block, const Layout& copies);
/// Each mode is (copies, block): blocks interleave.
KILN_API Layout raked_product(const Layout& block, const Layout& copies);
/// Repeats `block` to fill `shape`, first along the mode of lowest `order`, or else the leftmost.
KILN_API Layout tile_to_shape(const Layout& block, const IntTuple& shape,
                              const IntTuple& order = {});

/// Compact, with the modes of lower `order` faster. `order` nests like `shape`, or less deeply.
KILN_API Layout make_ordered_layout(const IntTuple& shape, const IntTuple& order);
/// Gives each coordinate itself: (M,N):(1@0,1@1).
KILN_API Layout make_identity_layout(const IntTuple& shape);
/// Modes `begin` to `end - 1` become one.
KILN_API Layout group_modes(const Layout& layout, int begin, int end);
/// The same memory as elements that are `factor` times as wide, or as narrow.
KILN_API Layout upcast(const Layout& layout, int64_t factor);
KILN_API Layout downcast(const Layout& layout, int64_t factor);
/// The size of each mode.
KILN_API IntTuple product_each(const IntTuple& shape);
/// The coordinate, nested like `shape`, that `index` stands for.
KILN_API IntTuple idx2crd(const Int& index, const IntTuple& shape);

/// Fixes the integers of `coordinate`, and keeps one mode for each `_`. A swizzled layout takes the
/// offset inside its swizzle.
KILN_API OffsetLayout slice(const Layout& layout, const IntTuple& coordinate);
/// The tile at `coordinate` among the tiles. A short coordinate is padded with `_`.
KILN_API OffsetLayout local_tile(const Layout& layout, const Tiler& tiler,
                                 const IntTuple& coordinate);
/// Thread `index`'s element of every tile, when `threads` covers one tile.
KILN_API OffsetLayout local_partition(const Layout& layout, const Layout& threads,
                                      const Int& index);

// The steps of the last three, for tensors.
namespace detail {

KILN_API Layout keeping_swizzle(const Layout& original, const Layout& result);
/// The modes that `coordinate` has `_` for.
KILN_API Layout kept_modes(const Layout& layout, const IntTuple& coordinate);
/// What picks a tile, or an element of each tile, from a `zipped_divide` of this shape.
KILN_API IntTuple pick_tile(const IntTuple& tiles, const IntTuple& coordinate);
KILN_API IntTuple pick_from_each_tile(const IntTuple& tiles, const IntTuple& coordinate);
/// The coordinate, with an integer for each mode, that `layout` sends to `offset`.
KILN_API IntTuple coordinate_of(const Layout& layout, const Int& offset);

}  // namespace detail

}  // namespace kiln
