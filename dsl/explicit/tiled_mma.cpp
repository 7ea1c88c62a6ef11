// Which thread has which elements of a product's operands.

#include "dsl/explicit/tiled_mma.h"

#include "dsl/tensor_memory.h"
#include "dsl/threads.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

/// Which of M, N and K the modes of A, B and C are.
constexpr std::pair<int, int> modes_of[] = {{0, 2}, {1, 2}, {0, 1}};

Layout grid_of(int along_m, int along_n, Location where) {
  if (along_m < 1 || along_n < 1)
    throw LayoutError("a TiledMma has at least one atom along each mode", where);
  return Layout::column_major({along_m, along_n});
}

bool reads_from_memory(const Layout& operand) { return operand.mode(0).cosize() == 1; }

}  // namespace

TiledMma::TiledMma(std::string_view atom, int along_m, int along_n, Location where)
    : TiledMma(atom, grid_of(along_m, along_n, where), _, where) {}

TiledMma::TiledMma(std::string_view atom, const Layout& atom_layout, const Tiler& permutation,
                   Location where)
    : atom_(mma_atom(atom, where)) {
  std::vector<Layout> counts = atom_layout.modes();
  std::vector<Tiler> orders = permutation.layout() ? std::vector{permutation} : permutation.modes();
  if (counts.size() > 3 || orders.size() > 3 ||
      right_inverse(atom_layout).size() != atom_layout.size())
    throw LayoutError(
        fmt::format("a TiledMma numbers its atoms over (M,N,K) without gaps, which {} "
                    "and {} do not",
                    to_string(atom_layout), to_string(permutation)),
        where);
  counts.resize(3);
  orders.resize(3, Tiler(_));
  atom_layout_ = Layout::of(counts);
  for (auto [extent, count, order] :
       llvm::zip(std::array{atom_.m, atom_.n, atom_.k}, counts, orders)) {
    const int64_t least = extent * count.size();
    const Layout& own = permutation_.emplace_back(order.layout().value_or(Layout(least, 1)));
    if (!order.modes().empty() || own.size() % least != 0 ||
        right_inverse(own).size() != own.size())
      throw LayoutError(fmt::format("the permutation {} must reorder a multiple of {} elements",
                                    to_string(order), least),
                        where);
  }
}

int64_t TiledMma::tile_size(int mode, Location where) const {
  if (mode < 0 || mode > 2)
    throw LayoutError(
        fmt::format("a TiledMma has modes 0, 1 and 2, for M, N and K, and no {}", mode), where);
  return permutation_[mode].size();
}

bool TiledMma::is_grid() const {
  const auto is_in_order = [](const Layout& layout) { return coalesce(layout).depth() == 0; };
  return !is_scalar(atom_) && atom_.threads > 1 && atom_layout_.mode(2).size() == 1 &&
         is_in_order(atom_layout_) && llvm::all_of(permutation_, is_in_order);
}

Layout TiledMma::by_thread(const Layout& tensor, Part part) const {
  const auto [rows, columns] = modes_of[static_cast<int>(part)];
  const int extents[] = {atom_.m, atom_.n, atom_.k};
  const IntTuple counts = product_each(atom_layout_.shape());
  check_fit(tensor.shape(), {tile_size(rows), tile_size(columns)},
            fmt::format("{} over {}", atom_.name, to_string(atom_layout_)));
  const Layout reordered = logical_divide(tensor, {permutation_[rows], permutation_[columns]});
  const Layout& own = part == Part::a ? atom_.a : part == Part::b ? atom_.b : atom_.c;
  const Layout atoms =
      composition(zipped_divide(reordered, {extents[rows], extents[columns]}), {own, _});
  // ((atom's thread, (atom's row, atom's column)), (atom's value, (further rows, columns, ...)))
  const Layout tiles = zipped_divide(atoms, {_, {counts[rows], counts[columns]}});

  std::vector<Layout> threads{tiles.mode(0).mode(0)};
  for (int mode = 0; mode < 3; ++mode)
    threads.push_back(mode == rows || mode == columns ? tiles.mode(0).mode(1).mode(mode == columns)
                                                      : Layout(counts[mode], 0));
  const Layout order = right_inverse(logical_product(Layout(atom_.threads, 1), atom_layout_));
  std::vector<Layout> values = tiles.mode(1).mode(1).modes();
  values.insert(values.begin(), tiles.mode(1).mode(0));
  return Layout::of({composition(Layout::of(threads), order), Layout::of(values)});
}

ThrMma TiledMma::get_slice(const Int& thread) const { return {*this, thread}; }

Layout TiledMma::one_tile(Part part) const {
  const auto [rows, columns] = modes_of[static_cast<int>(part)];
  const Layout tile = by_thread(Layout::column_major({tile_size(rows), tile_size(columns)}), part);
  return Layout::of({tile.mode(0), group_modes(tile.mode(1), 1, 3)});
}

ThreadValueLayout TiledMma::held(const Shape& tile, Part part, Location where) const {
  if (Trace::active()) {
    Trace::at(where);
    require_atom(atom_);
  }
  if (tile.size() != 2)
    throw LayoutError("a TiledMma repeats its atom over tiles of two axes", where);
  if (part == Part::b && atom_.asynchronous)
    throw LayoutError(atom_.name + " reads its second operand from shared memory", where);
  if (atom_.sparse && part != Part::c)
    throw LayoutError("the compiler arranges the operands of " + atom_.name, where);
  const Layout matrix = Layout::column_major(IntTuple::of(tile));
  return {tile, by_thread(part == Part::b ? select<1, 0>(matrix) : matrix, part)};
}

Tensor TiledMma::make_fragment_A(const Tensor& partition, Location where) const {
  return atom_.asynchronous && reads_from_memory(atom_.a)
             ? partition
             : make_fragment_like(partition, atom_.input, where);
}

Tensor TiledMma::make_fragment_B(const Tensor& partition, Location where) const {
  return atom_.asynchronous ? partition : make_fragment_like(partition, atom_.input_b, where);
}

Tensor TiledMma::make_fragment_C(const Tensor& partition, Location where) const {
  Trace::in_launch(where, "an accumulator");
  require_atom(atom_);
  if (atom_.asynchronous && atom_.threads == 1) {
    const Shape extents = tile_shape(whole_of(partition, "make_fragment_C"), "make_fragment_C");
    return get_slice(0).partition_C(make_tensor(tensor_memory(extents, atom_.accumulator)));
  }
  tile_shape(partition, "make_fragment_C");
  TensorState view = make_tensor(atom_.accumulator, shape(partition)).state();
  view.partition = partition.state().partition;
  if (atom_.asynchronous) {
    whole_of(partition, "the accumulator of " + atom_.name);
    view.registers = std::make_shared<Registers>(atom_.accumulator, tile_layout_of(partition));
  }
  return make_view(view);
}

Tensor ThrMma::partition(const Tensor& tensor, Part part, Location where) const {
  Trace::at(where);
  return partitioned(
      tensor, [&](const Layout& layout) { return by_thread(layout, part); }, thread_, 2);
}

OffsetLayout ThrMma::partition(const Layout& layout, Part part) const {
  return values_of(layout, by_thread(layout.plain(), part), thread_);
}

Tensor partition_fragment_C(const TiledMma& mma, const IntTuple& shape, Location where) {
  const Int index = mma.thread_count() > 1 ? Int(thread(where)) : Int(0);
  return mma.get_slice(index).partition_fragment_C(make_identity_tensor(shape, where), where);
}

}  // namespace kiln
