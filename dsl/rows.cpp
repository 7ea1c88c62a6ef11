#include "kiln/dsl/rows.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <string>

#include "kiln/dsl/control.h"
#include "kiln/dsl/host.h"
#include "kiln/dsl/schedule.h"
#include "kiln/dsl/shape.h"
#include "kiln/runtime/error.h"

namespace kiln {
namespace {

constexpr int vector_bytes = 16;
constexpr int portable_cluster = 8;

[[noreturn]] void refuse(Location where, const std::string& message) {
  throw Error(std::string(where.file_name()) + ":" + std::to_string(where.line()) + ": " + message);
}

/// A tensor as [groups, rows, length]. Rows along the last axis make one group.
Tensor as_rows(const Tensor& tensor, int axis, Location where) {
  if (axis == tensor.rank() - 1) return tensor.merge_axes(0, axis, where).expand_dims(0, where);
  return tensor.flatten(axis + 1, -1, where).merge_axes(0, axis, where).transpose(where);
}

int run_of(const Tensor& tensor) { return vector_bytes / size_of(tensor.dtype()); }

/// Whether to read each row through a window that starts on the 16-byte boundary before it.
bool needs_shift(const Tensor& x, int axis, const RowsOptions& options) {
  constexpr int shortest = 1000;  // A shifted row takes a block of its own.
  if (axis != x.rank() - 1 || !x.is_contiguous(axis) || choose(x.dim(axis) < shortest))
    return false;
  Value aligned = x.misalignment() == 0, evenly_spaced = true;
  for (int i = 0; i < axis; ++i) {
    aligned = aligned && x.stride(i) % run_of(x) == 0;
    if (i + 1 < axis)
      evenly_spaced =
          evenly_spaced && (x.dim(i) == 1 || x.stride(i) == x.stride(i + 1) * x.dim(i + 1));
  }
  // Column sums need all of a block's rows to have one shift, so shifts must repeat.
  return !choose(aligned) && (options.column_sums.empty() || choose(evenly_spaced));
}

/// Whether each row of `other` is as far from a 16-byte boundary as that row of `x`.
bool shifts_like(const Tensor& other, const Tensor& x) {
  if (run_of(other) != run_of(x) || !other.is_contiguous(x.rank() - 1)) return false;
  Value alike = other.misalignment() == x.misalignment();
  for (int i = 0; i + 1 < x.rank(); ++i)
    alike = alike && (other.stride(i) - x.stride(i)) % run_of(x) == 0;
  return choose(alike);
}

DType column_sum_type(const Tensor& sums) { return sums.dtype() == f64 ? f64 : f32; }

struct Tiling {
  int64_t rows = 1, columns = 1;  ///< Of one block's chunk.
  int warps = 4, cluster = 1;
  bool held = true;  ///< One chunk for each block of the cluster covers the row.
  bool shifted = false;
};

/// Gives every thread about the same number of elements. As rows lengthen, a block takes fewer of
/// them, then more warps, then a cluster shares one, and at last they are streamed.
Tiling choose_tiling(const Tensor& x, int axis, const RowsOptions& options, Location where) {
  const int width = size_of(x.dtype());
  const int64_t per_thread = options.elements_per_thread > 0 ? options.elements_per_thread
                             : width == 8                    ? 16
                                                             : 32;
  const int64_t per_warp = 32 * per_thread;
  const auto at_most_the_rows = [&](int64_t limit) {
    return std::bit_ceil<uint64_t>(choose_extent(as_rows(x, axis, where).dim(1), limit));
  };

  Tiling tiling{.shifted = needs_shift(x, axis, options)};
  // Where a row's elements lie apart, neighbouring rows fill the memory's sectors.
  if (!x.is_contiguous(axis))
    tiling.rows = at_most_the_rows(std::min<int64_t>(64 / width, per_warp));
  const int64_t warp_columns = std::max<int64_t>(per_warp / tiling.rows, 1);
  const Value length = x.dim(axis) + (tiling.shifted ? run_of(x) - 1 : 0);

  if (choose(length <= 4 * warp_columns)) {
    tiling.columns = choose_extent(length, 4 * warp_columns);
    const int64_t fit = std::bit_floor<uint64_t>(4 * per_warp / tiling.columns);
    if (!tiling.shifted) tiling.rows = axis == x.rank() - 1 ? fit : at_most_the_rows(fit);
    tiling.warps = std::bit_ceil<unsigned>(cdiv(tiling.rows * tiling.columns, per_warp));
    return tiling;
  }

  int64_t shared_per_warp = 0;
  for (const Tensor& sums : options.column_sums)
    shared_per_warp += per_warp * size_of(column_sum_type(sums));
  const int most_warps = std::min<int64_t>(options.single_pass ? 8 : 16,
                                           target().shared_bytes * 0.9 / (shared_per_warp + 1));
  const int widest_cluster = std::min(portable_cluster, target().max_cluster);
  for (int fewest = 5; tiling.cluster <= (options.single_pass ? 1 : widest_cluster);
       tiling.cluster *= 2, fewest = most_warps / 2 + 1) {
    if (!choose(length <= tiling.cluster * most_warps * warp_columns)) continue;
    tiling.warps = std::min(fewest, most_warps);
    while (tiling.warps < most_warps &&
           !choose(length <= tiling.cluster * tiling.warps * warp_columns))
      ++tiling.warps;
    tiling.columns = tiling.warps * warp_columns;
    return tiling;
  }

  tiling.held = false;
  tiling.warps = 8;
  tiling.columns = tiling.warps * warp_columns;
  // Rows this long are few, and would leave SMs idle at one block each.
  tiling.cluster = widest_cluster > 1 && choose(length >= 64 * tiling.columns) ? widest_cluster : 1;
  return tiling;
}

/// out[j] = the sum over i of partials[i, j]
void sum_partials(const Tensor& partials, const Tensor& out, Location where) {
  constexpr int64_t depth = 64, width = 32;
  launch(
      {.grid = cdiv(out.dim(0), width), .warps = 4},
      [&] {
        Var total = zeros({depth, width}, partials.dtype());
        for (Value i : range(cdiv(partials.dim(0), depth)))
          total += load(partials.tile({depth, width}, {i, block()}));
        store(out.tile({width}, {block()}), cast(sum(total, 0), out.dtype()));
      },
      where);
}

}  // namespace

struct Rows::State {
  struct Loaded {
    Tensor tensor;
    double padding;
    Value chunk;
  };

  /// Where this block's chunk starts in round `round` of a pass.
  Value origin_of(const Value& round) const {
    const Value index = tiling.cluster > 1 ? round * tiling.cluster + cluster_rank() : round;
    return tiling.shifted ? index * tiling.columns - shift : index * tiling.columns;
  }

  Value rounds() const { return cdiv(x.dim(axis) + shift, tiling.columns * tiling.cluster); }

  const Value& origin(Location where) const {
    if (!current)
      refuse(where, "a chunk exists only in a pass over the row, such as `sum` or `store`");
    return *current;
  }

  void visit(const Value& round, const std::function<void()>& body, Location where) {
    if (current) refuse(where, "a pass over the row cannot start inside another");
    current.emplace(origin_of(round));
    body();
    current.reset();
    if (!tiling.held) loaded.clear();
  }

  Tensor x;
  int axis = 0;
  Tiling tiling;
  Value group, first_row, shift;
  /// For each column sum: this block's running totals if rows are held, or else its cluster's.
  std::vector<Tensor> totals;
  std::optional<Value> current;
  std::vector<Loaded> loaded;
};

Tensor Rows::chunk(const Tensor& tensor, Location where) const {
  const State& s = state_;
  const Value& origin = s.origin(where);
  if (tensor.rank() <= 1 && (tensor.rank() == 0 || s.x.rank() > 1))
    return tensor.flatten(0, -1, where)
        .expand_dims(0, where)
        .window({1, s.tiling.columns}, {0, origin}, where);
  if (tensor.rank() != s.x.rank())
    refuse(where, "a tensor of " + std::to_string(tensor.rank()) +
                      " axes has no chunk in rows of one with " + std::to_string(s.x.rank()));
  const Tensor window =
      as_rows(tensor, s.axis, where)
          .window({s.tiling.rows, s.tiling.columns}, {s.group, s.first_row, origin}, where);
  return s.tiling.shifted && shifts_like(tensor, s.x) ? window.assume_aligned() : window;
}

Tensor Rows::each(const Tensor& tensor, Location where) const {
  const State& s = state_;
  const Tensor rows = as_rows(s.x, s.axis, where);
  return tensor.flatten(0, -1, where)
      .unflatten(0, {rows.dim(0), rows.dim(1), 1}, where)
      .window({s.tiling.rows, 1}, {s.group, s.first_row, 0}, where);
}

Value Rows::columns(Location where) const {
  return iota({1, state_.tiling.columns}, 1, where) + state_.origin(where);
}

Value Rows::inside(Location where) const {
  const Tiling& tiling = state_.tiling;
  const Value length = state_.x.dim(state_.axis), index = columns(where);
  if (tiling.shifted) return index >= 0 && index < length;
  if (tiling.held && choose(length == tiling.columns * tiling.cluster))
    return full({1, tiling.columns}, true, boolean);
  return index < length;
}

Value Rows::count(Location where) const {
  const Value &origin = state_.origin(where), length = state_.x.dim(state_.axis);
  return maximum(minimum(origin + state_.tiling.columns, length) - maximum(origin, 0), 0);
}

Value Rows::pick(const Tensor& tensor, const Operand& column) const {
  const State& s = state_;
  const Value row = s.first_row + iota({s.tiling.rows, 1}, 0, column.where);
  return gather(as_rows(tensor, s.axis, column.where), {s.group, row, column}, {}, column.where);
}

Value Rows::load(const Tensor& tensor, double padding, Location where) {
  state_.origin(where);
  for (const State::Loaded& earlier : state_.loaded)
    if (&earlier.tensor.state() == &tensor.state() && earlier.padding == padding)
      return earlier.chunk;
  const Value fill = tensor.dtype() == boolean ? Value(padding > 0) : cast(padding, tensor.dtype());
  state_.loaded.push_back(
      {tensor, padding, kiln::load(chunk(tensor, where), {.padding = fill}, where)});
  return state_.loaded.back().chunk;
}

void Rows::for_chunks(const std::function<void()>& body, Location where) {
  if (state_.tiling.held) return state_.visit(0, body, where);
  for (Value round : range({state_.rounds(), where})) state_.visit(round, body, where);
}

void Rows::store(const Tensor& tensor, const Chunk& chunk, Location where) {
  for_chunks(
      [&] { kiln::store(this->chunk(tensor, where), {cast(chunk(), tensor.dtype()), where}); },
      where);
}

void Rows::store_each(const Tensor& tensor, const Operand& value) {
  const Operand converted(cast(value, tensor.dtype()), value.where);
  if (state_.tiling.cluster == 1) return kiln::store(each(tensor, value.where), converted);
  for (auto _ : when(cluster_rank() == 0)) kiln::store(each(tensor, value.where), converted);
}

void Rows::store_cumsum(const Tensor& tensor, DType accumulator, const Chunk& chunk,
                        Location where) {
  const Tiling& tiling = state_.tiling;
  Var carry = zeros({tiling.rows, 1}, accumulator, where);
  const auto running_sums = [&] {
    const Value terms = cast(chunk(), accumulator), sums = cumsum(terms, 1);
    if (tiling.held && tiling.cluster == 1) return sums;
    // Each block tells block r what it adds before r's chunk; slot `cluster` is the whole round.
    const Value total = kiln::sum(terms, 1, keep_dims), before = carry;
    if (tiling.cluster == 1) {
      carry += total;
      return sums + before;
    }
    const Value slot = iota({1, tiling.cluster + 1, 1}, 1);
    const Value offered = kiln::where(slot > cluster_rank(), expand_dims(total, 1), 0);
    const Value prefixes = kiln::sum(offered, 2, {.keep_dims = true, .cluster = true});
    carry += kiln::sum(kiln::where(slot == tiling.cluster, prefixes, 0), 1);
    return sums + (before + kiln::sum(kiln::where(slot == cluster_rank(), prefixes, 0), 1));
  };
  store(tensor, running_sums, where);
}

void Rows::add_to_columns(int which, const Operand& value) {
  const State& s = state_;
  if (which < 0 || which >= std::ssize(s.totals))
    refuse(value.where, "the options' column_sums has no number " + std::to_string(which));
  const Tensor& totals = s.totals[which];
  Value terms = cast(value, totals.dtype());
  if (s.tiling.rows > 1) terms = where(valid(chunk(s.x, value.where)), terms, 0);
  if (s.tiling.held) return kiln::store(totals, kiln::load(totals) + terms);
  const Tensor part = chunk(totals, value.where);
  kiln::store(part, kiln::load(part) + kiln::sum(terms, 0, keep_dims));
}

Values Rows::reduce(const std::function<Values()>& chunks, const Values& identity,
                    const Combiner& combine, Location where) {
  std::vector<Var> totals;
  state_.visit(
      0,
      [&] {
        for (const Value& first : chunks()) totals.emplace_back(first, where);
      },
      where);
  const auto read = [&] { return Values(totals.begin(), totals.end()); };
  if (!state_.tiling.held) {
    const auto merge = [&] {
      const Values merged = combine(read(), chunks());
      for (size_t i = 0; i < totals.size(); ++i) totals[i] = Operand(merged[i], where);
    };
    for (Value round : range(1, {state_.rounds(), where})) state_.visit(round, merge, where);
  }
  const bool cluster = state_.tiling.cluster > 1;
  if (!cluster && totals[0].shape()[1] == 1) return read();
  return kiln::reduce(read(), 1, identity, combine, {.keep_dims = true, .cluster = cluster}, where);
}

Values Rows::sums(const std::function<Values()>& chunks, Location where) {
  Values zeros;  // Their number is known only once the first chunk is traced.
  const auto widened = [&] {
    Values terms;
    for (const Value& chunk : chunks()) {
      const DType type = chunk.dtype();
      terms.push_back(cast(chunk, type == boolean                 ? i32
                                  : is_float(type) && type != f64 ? f32
                                                                  : type));
    }
    while (zeros.size() < terms.size()) zeros.emplace_back(0);
    return terms;
  };
  const auto add = [](const Values& a, const Values& b) {
    Values totals;
    for (size_t i = 0; i < a.size(); ++i) totals.push_back(a[i] + b[i]);
    return totals;
  };
  return reduce(widened, zeros, add, where);
}

Value Rows::sum(const Chunk& chunk, Location where) {
  return sums([&] { return Values{chunk()}; }, where)[0];
}

Value Rows::max(const Chunk& chunk, Location where) {
  Values identity;  // Its type is the chunk's, which is known only once the first is traced.
  const auto chunks = [&] {
    const Value terms = chunk();
    if (identity.empty()) identity.push_back(lowest(terms.dtype(), where));
    return Values{terms};
  };
  const auto greater = [](const Values& a, const Values& b) { return Values{maximum(a[0], b[0])}; };
  return reduce(chunks, identity, greater, where)[0];
}

void for_rows(const Tensor& tensor, int axis, const std::function<void(Rows&)>& body,
              RowsOptions options, Location where) {
  const Tensor x = tensor.rank() == 0 ? tensor.expand_dims(0, where) : tensor;
  if (axis < -x.rank() || axis >= x.rank())
    refuse(where, "axis " + std::to_string(axis) + " is out of range for a tensor of " +
                      std::to_string(tensor.rank()) + " axes");
  if (axis < 0) axis += x.rank();
  const Tiling tiling = choose_tiling(x, axis, options, where);
  const Tensor view = as_rows(x, axis, where);
  const Value tiles_a_group = cdiv(view.dim(1), tiling.rows), tiles = view.dim(0) * tiles_a_group;
  const bool one_group = axis == x.rank() - 1;

  const auto shift_of = [&](const Value& row) {
    return tiling.shifted ? view[0][row].misalignment(where) : Value(0);
  };
  const auto state_of = [&](const Value& tile) {
    return Rows::State{.x = x,
                       .axis = axis,
                       .tiling = tiling,
                       .group = one_group ? Value(0) : tile / tiles_a_group,
                       .first_row = (one_group ? tile : tile % tiles_a_group) * tiling.rows,
                       .shift = shift_of(tile)};
  };
  const auto run = [&](Rows::State state) {
    Rows rows(state);
    body(rows);
  };
  const auto launch_clusters = [&](const Value& count, const std::function<void()>& each) {
    launch({.grid = count * tiling.cluster, .warps = tiling.warps, .cluster = tiling.cluster}, each,
           where);
  };
  if (options.column_sums.empty())
    return launch_clusters(tiles, [&] { run(state_of(block() / tiling.cluster)); });

  // Few clusters go round the rows, and leave a row of partial sums each. Shifts repeat every
  // `run_of(x)` rows; rounding to that wastes less of two waves than of one.
  const Value resident = resident_blocks(where) / tiling.cluster;
  const Value clusters =
      minimum(tiles, tiling.shifted ? maximum(2 * resident / run_of(x), 1) * run_of(x) : resident);
  std::vector<Tensor> partials;
  for (const Tensor& sums : options.column_sums)
    partials.push_back(
        workspace({clusters, view.dim(2)}, column_sum_type(sums), {.zeroed = !tiling.held}, where));
  launch_clusters(clusters, [&] {
    const Value first = block() / tiling.cluster;
    std::vector<Tensor> totals;
    for (const Tensor& partial : partials) {
      totals.push_back(
          tiling.held ? shared({tiling.rows, tiling.columns}, partial.dtype(), "column_sums", where)
                      : partial[first]);
      if (tiling.held) store(totals.back(), zeros({tiling.rows, tiling.columns}, partial.dtype()));
    }
    for (Value tile : range(first, tiles, clusters)) {
      Rows::State state = state_of(tile);
      state.totals = totals;
      run(std::move(state));
    }
    for (size_t i = 0; i < partials.size() && tiling.held; ++i)
      store(partials[i].window({tiling.columns}, {first, state_of(first).origin_of(0)}, where),
            sum(load(totals[i]), 0));
  });
  for (size_t i = 0; i < partials.size(); ++i)
    sum_partials(partials[i], options.column_sums[i], where);
}

}  // namespace kiln
