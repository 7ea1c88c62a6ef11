// Which thread copies which elements.

#include "dsl/tiled.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

/// The inverse of `layout`, as a function of coordinates of `shape`.
Layout inverse_over(const Layout& layout, const IntTuple& shape) {
  return composition(right_inverse(layout), Layout::column_major(shape));
}

std::pair<Layout, Tiler> raked_pattern(const Layout& threads, const Layout& values,
                                       Location where) {
  const auto is_numbering = [](const Layout& l) { return right_inverse(l).size() == l.size(); };
  if (!is_numbering(threads) || !is_numbering(values))
    throw LayoutError(fmt::format("a TiledCopy's layouts must number their elements without gaps, "
                                  "which {} and {} do not",
                                  to_string(threads), to_string(values)),
                      where);
  const Layout owners = raked_product(threads, values);
  return {inverse_over(owners, {threads.size(), values.size()}), product_each(owners.shape())};
}

TiledCopy like_mma(const CopyAtom& atom, const Layout& layout, const TiledMma& mma, int rows,
                   int columns, Location where) {
  return TiledCopy::of(atom, layout, Tiler({mma.tile_size(rows), mma.tile_size(columns)}, where));
}

}  // namespace

TiledCopy::TiledCopy(const CopyAtom& atom, std::pair<Layout, Tiler> pattern, Location where)
    : CopyAtom(atom), layout_(std::move(pattern.first)), tiler_(std::move(pattern.second)) {
  const IntTuple own = product_each(reference().shape());
  if (layout_.rank() != 2 || layout_.mode(0).size() % own[0].size() != 0 ||
      layout_.mode(1).size() % own[1].size() != 0)
    throw LayoutError(
        fmt::format("{} takes (threads, values) of {}, which do not divide those of {}", name,
                    to_string(own), to_string(layout_)),
        where);
}

TiledCopy::TiledCopy(const CopyAtom& atom, const Layout& threads, const Layout& values,
                     Location where)
    : TiledCopy(atom, raked_pattern(threads, values, where), where) {}

TiledCopy TiledCopy::of(const CopyAtom& atom, const Layout& layout, const Tiler& tiler) {
  return {atom, std::pair(layout, tiler), tiler.where};
}

/// The side of the atom that is in registers, which the pattern describes.
const Layout& TiledCopy::reference() const { return kind == Kind::stmatrix ? source : destination; }

Layout TiledCopy::by_thread(const Layout& tensor, const Layout& side) const {
  check_fit(tensor.shape(), tiler_.shape(), "the copy " + to_string(layout_));
  // ((atom's thread, atom's value), (other threads, other values)), as `side` has the first two.
  const Layout atoms = composition(zipped_divide(layout_, product_each(reference().shape())),
                                   {composition(right_inverse(reference()), side), _});
  const auto both = [&](int i) {
    return Layout::of({atoms.mode(0).mode(i), atoms.mode(1).mode(i)});
  };
  const Layout pattern = Layout::of({coalesce(both(0)), coalesce(both(1), {1, 1})});
  const Layout tiles = composition(zipped_divide(tensor, tiler_), {pattern, _});
  std::vector<Layout> values =
      tensor.rank() > 1 ? tiles.mode(1).modes() : std::vector{tiles.mode(1)};
  values.insert(values.begin(), tiles.mode(0).mode(1));
  return Layout::of({tiles.mode(0).mode(0), Layout::of(values)});
}

Layout TiledCopy::retiled(const Layout& fragment) const {
  // Where in the tile each group of the fragment's values lies, and so the order that they come in.
  const int64_t values = fragment.mode(0).size();
  const Layout groups = upcast(inverse_over(layout_, tiler_.shape()), thread_count() * values);
  const Layout order = zipped_divide(logical_product(Layout(values, 1), right_inverse(groups)),
                                     reference().mode(1).size());
  std::vector<IntTuple> extents{values};
  for (const IntTuple& mode : groups.shape().modes()) extents.emplace_back(mode.size());
  check_fit(fragment.shape(), IntTuple::of(extents), "the copy " + to_string(layout_));
  const Layout tiles = composition(zipped_divide(fragment, IntTuple::of(extents)), {order, _});
  std::vector<Layout> modes = tiles.mode(1).modes();
  modes[0] = tiles.mode(0);
  return Layout::of(modes);
}

ThrCopy TiledCopy::get_slice(const Int& thread) const { return {*this, thread}; }

Layout TiledCopy::get_layoutS_TV() const {
  const Layout tile = by_thread(Layout::column_major(tiler_.shape()), source);
  return Layout::of({tile.mode(0), tile.mode(1).mode(0)});
}

Layout TiledCopy::get_layoutD_TV() const {
  const Layout tile = by_thread(Layout::column_major(tiler_.shape()), destination);
  return Layout::of({tile.mode(0), tile.mode(1).mode(0)});
}

ThreadValueLayout TiledCopy::over(const Shape& tile, Location where) const {
  if (Trace::active()) Trace::at(where);
  return {tile, by_thread(Layout::column_major(IntTuple::of(tile)), reference())};
}

Tensor ThrCopy::partition(const Tensor& tensor, const Layout& side, Location where) const {
  Trace::at(where);
  return partitioned(
      tensor, [&](const Layout& layout) { return tiled_.by_thread(layout, side); }, thread_,
      static_cast<int>(tiled_.tiler_.modes().size()));
}

Tensor ThrCopy::partition_S(const Tensor& source, Location where) const {
  return partition(source, tiled_.source, where);
}
Tensor ThrCopy::partition_D(const Tensor& destination, Location where) const {
  return partition(destination, tiled_.destination, where);
}
OffsetLayout ThrCopy::partition_S(const Layout& source) const {
  return values_of(source, tiled_.by_thread(source.plain(), tiled_.source), thread_);
}
OffsetLayout ThrCopy::partition_D(const Layout& destination) const {
  return values_of(destination, tiled_.by_thread(destination.plain(), tiled_.destination), thread_);
}

Tensor ThrCopy::retile_S(const Tensor& fragment, Location where) const {
  Trace::at(where);
  return make_view(
      transformed(fragment.state(), [&](const Layout& l) { return tiled_.retiled(l); }));
}

TiledCopy make_tiled_copy_A(const CopyAtom& atom, const TiledMma& mma, Location where) {
  return like_mma(atom, mma.get_layoutA_TV(), mma, 0, 2, where);
}
TiledCopy make_tiled_copy_B(const CopyAtom& atom, const TiledMma& mma, Location where) {
  return like_mma(atom, mma.get_layoutB_TV(), mma, 1, 2, where);
}
TiledCopy make_tiled_copy_C(const CopyAtom& atom, const TiledMma& mma, Location where) {
  return like_mma(atom, mma.get_layoutC_TV(), mma, 0, 1, where);
}

TiledCopy make_tmem_copy(const CopyAtom& atom, const Tensor& accumulator, Location where) {
  Trace::at(where);
  if (!accumulator.state().matrix || atom.kind < CopyAtom::Kind::tensor_memory_load)
    reject("make_tmem_copy needs a tcgen05 atom and tensor memory, not {} and {}", atom.name,
           describe(accumulator));
  const int64_t columns = atom.source.mode(1).size();
  const Layout rows({128, columns}, {1, 128});
  const Tiler matrix({128, columns}, where);
  // An MMA's accumulator has its rows and columns inside mode 0.
  const bool nested = shape(accumulator)[0].rank() == 2;
  return TiledCopy::of(atom, rows, nested ? Tiler::by_mode({matrix}) : matrix);
}

Layout swizzle_atom(int swizzle_bytes, DType type, bool k_major, Location where) {
  if (!llvm::is_contained({0, 32, 64, 128}, swizzle_bytes))
    throw LayoutError(fmt::format("the swizzle is 0, 32, 64 or 128 bytes, not {}", swizzle_bytes),
                      where);
  const int width = std::max(swizzle_bytes, 16) / size_of(type);
  const Layout rows = k_major ? Layout({8, width}, {width, 1}) : Layout({width, 8}, {1, width});
  return swizzle_bytes ? rows.swizzled(hardware_swizzle(swizzle_bytes, type)) : rows;
}

}  // namespace kiln
