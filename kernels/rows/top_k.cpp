// A short row is sorted as one tile. Of a long one, radix selection finds the k greatest elements,
// which are then sorted. As a rule that looks at a small part of the row: cut into groups, a row
// has its k greatest elements in the k groups with the greatest maxima.

#include <algorithm>
#include <bit>

#include "dsl/launch_early.h"
#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/rows/radix_select.h"

namespace kiln::kernels {
namespace {

using namespace detail;

constexpr int64_t longest_sort = 1024;
/// A tile gives so few elements without a sort, and may then be longer.
constexpr int64_t most_picks = 16, longest_pick = 2048;

/// Matrices with a row for each of x's.
struct Top {
  Tensor values, indices;
};

void top_k_by_sorting(const Tensor& x, int k, const Top& top) {
  const int64_t width = std::bit_ceil<uint64_t>(choose_extent(x.dim(1), longest_pick));
  const int64_t rows = cdiv(longest_sort, width);
  launch_early({.grid = cdiv(x.dim(0), rows), .warps = 4}, [&] {
    const Sorted best =
        top_k(load(x.tile({rows, width}, {block(), 0}), {.padding = lowest(x.dtype())}), k);
    store(top.values.tile({rows, k}, {block(), 0}), best.values);
    store(top.indices.tile({rows, k}, {block(), 0}), cast(best.indices, i64));
  });
}

/// Windows of a row that start on 16-byte boundaries, so that the first may start before the row.
struct AlignedRow {
  explicit AlignedRow(const Tensor& x) : row(x), shift(x.is_contiguous(0) ? x.misalignment() : 0) {}

  /// Enough for any row of x.
  static Value count(const Tensor& x, int64_t width) { return cdiv(x.dim(-1) + 15, width); }

  Tensor chunk(int64_t width, const Value& number) const {
    const Tensor window = row.window({width}, {number * width - shift});
    return row.is_contiguous(0) ? window.assume_aligned() : window;
  }

  Candidates candidates() const {
    const auto read = [this](const Value& number) {
      const Tensor window = chunk(Candidates::width(), number);
      return Candidates::Chunk{load(window), coords(window, 0), valid(window)};
    };
    return {row.dtype(), cdiv(row.dim(0) + shift, Candidates::width()), read};
  }

  Tensor row;
  Value shift;
};

/// Sorts the elements of `row` at `places`, of which those below 0 come last.
void store_sorted(const Tensor& row, const Value& places, const Tensor& values,
                  const Tensor& indices) {
  const Sorted sorted = sort(gather(row, {places}, {.padding = lowest(row.dtype())}), true);
  store(values, sorted.values);
  store(indices, cast(take_along_axis(places, sorted.indices, 0), i64));
}

Tensor group_maxima(const Tensor& x, int64_t group) {
  constexpr int64_t width = 4096;
  const Tensor maxima =
      aligned_workspace({x.dim(0), cdiv(AlignedRow::count(x, group), 16) * 16}, x.dtype());
  const Value across = cdiv(maxima.dim(1), width / group);
  launch_early({.grid = x.dim(0) * across, .warps = 4}, [&] {
    const Value row = block() / across, i = block() % across;
    const Value chunk = load(AlignedRow(x[row]).chunk(width, i), {.padding = lowest(x.dtype())});
    store(maxima.tile({width / group}, {row, i}), max(reshape(chunk, {-1, group}), 1));
  });
  return maxima;
}

void top_k_by_groups(const Tensor& x, int k, const Top& top) {
  // There should be about as many groups as the chosen ones have elements.
  int64_t group = 16;
  while (group < 256 && choose(x.dim(1) > 2 * k * group * group)) group *= 2;
  const Tensor maxima = group_maxima(x, group);
  // More warps end a row sooner, and fewer repeat less of the work.
  const int warps = k <= 256 && choose(x.dim(0) > 512) ? 2 : 8;
  launch_early({.grid = x.dim(0), .warps = warps, .stages = 1}, [&] {
    const Tensor groups = shared({k}, index_type(), "groups"),
                 chosen = shared({k}, index_type(), "chosen");
    radix_select(AlignedRow(maxima[block()]).candidates(), k, groups);
    const AlignedRow own(x[block()]);
    const auto members = [&](const Value& number) {
      const Shape shape{Candidates::width() / group, group};
      const Value which = number * shape[0] + iota(shape, 0), exists = which < k;
      const Value first = gather(groups, {minimum(which, k - 1)}) * group - own.shift;
      const Value places = reshape(where(exists, first + iota(shape, 1), -1), {-1});
      return Candidates::Chunk{gather(own.row, {places}), places, places >= 0 && places < x.dim(1)};
    };
    radix_select({x.dtype(), cdiv(k * group, Candidates::width()), members}, k, chosen);
    store_sorted(own.row, load(chosen), top.values.tile({k}, {block(), 0}),
                 top.indices.tile({k}, {block(), 0}));
  });
}

/// The indices of each row's k greatest elements. A cluster shares a long row.
Tensor select_greatest(const Tensor& x, int k) {
  const int64_t span = choose(x.dim(0) > 512) ? 32768 : 8192;
  int cluster = 1;
  while (2 * cluster <= target().max_cluster && choose(x.dim(1) > cluster * span)) cluster *= 2;
  const Tensor chosen = workspace({x.dim(0), k}, index_type());
  launch_early({.grid = x.dim(0) * cluster, .warps = 8, .cluster = cluster, .stages = 1}, [&] {
    radix_select(AlignedRow(x[block() / cluster]).candidates(), k, chosen[block() / cluster]);
  });
  return chosen;
}

void sort_runs(const Tensor& x, const Tensor& chosen, int64_t run, const Top& to) {
  const auto warps = static_cast<int>(std::bit_ceil<uint64_t>(cdiv(run, 128)));
  launch_early({.grid = {x.dim(0), cdiv(chosen.dim(1), run)}, .warps = warps}, [&] {
    const auto own = [&](const Tensor& matrix) { return matrix.tile({run}, {block(0), block(1)}); };
    store_sorted(x[block()], load(own(chosen), {.padding = -1}), own(to.values), own(to.indices));
  });
}

/// Merges pairs of sorted runs. Each element counts those of the other run that go before it.
void merge_runs(const Top& from, int64_t run, const Top& to) {
  constexpr int64_t width = 256;
  const Value k = from.values.dim(1);
  launch_early({.grid = {from.values.dim(0), cdiv(k, width)}, .warps = 8}, [&] {
    const Tensor row = from.values[block()], own = row.tile({width}, {block(1)});
    const Value number = block(1) * width / run, other = (number ^ 1) * run;
    const Value values = load(own), keys = radix_key(values), length = clamp(k - other, 0, run);
    Var ahead = zeros({width}, index_type());
    for (Value bit : range(std::countr_zero<uint64_t>(run), -1, -1)) {
      const Value count = ahead + (cast(1, index_type()) << bit);
      const Value rivals = radix_key(gather(row, {other + count - 1}));
      ahead = where(count <= length && (rivals > keys || (rivals == keys && number % 2 == 1)),
                    count, ahead);
    }
    const Values at{block(), coords(own, 0) - number % 2 * run + ahead};
    scatter(to.values, at, values, {.mask = valid(own)});
    scatter(to.indices, at, load(from.indices.tile({width}, {block(), block(1)})),
            {.mask = valid(own)});
  });
}

void top_k_by_selection(const Tensor& x, int k, const Top& top) {
  const Tensor chosen = select_greatest(x, k);
  // Merges go back and forth between the outputs and a workspace, and end in the outputs.
  const int merges = std::bit_width<uint64_t>((k - 1) / longest_sort);
  std::vector<Top> sides{top};
  if (merges > 0)
    sides.push_back({workspace({x.dim(0), k}, x.dtype()), workspace({x.dim(0), k}, i64)});
  sort_runs(x, chosen, std::min<int64_t>(k, longest_sort), sides[merges % 2]);
  for (int i = 0; i < merges; ++i)
    merge_runs(sides[(merges - i) % 2], longest_sort << i, sides[(merges - i - 1) % 2]);
}

Tensor as_matrix(const Tensor& tensor) { return tensor.merge_axes(0, tensor.rank() - 1); }

/// The k greatest elements of the last axis, greatest first, and their indices.
void top_k_kernel(Tensor x, int k) {
  require(x.rank() > 0, "x needs an axis to choose from");
  require(k >= 0, "k must not be negative");
  require(k <= x.dim(-1), "k is greater than the last extent");
  Values shape = x.shape();
  shape.back() = k;
  const Tensor values = output(shape, x.dtype()), indices = output(shape, i64);
  if (k == 0) return;
  const Tensor rows = as_matrix(x);
  const Top top{as_matrix(values), as_matrix(indices)};
  const Value length = rows.dim(1);
  if (choose(length <= (k <= most_picks ? longest_pick : longest_sort)))
    return top_k_by_sorting(rows, k, top);
  // Groups gain nothing where most are chosen, and one block would take long over very many.
  const bool has_groups =
      k <= longest_sort && choose(length >= 64 * int64_t{k} && length <= 1 << 22);
  (has_groups ? top_k_by_groups : top_k_by_selection)(rows, k, top);
}

}  // namespace

void add_top_k_kernels(std::vector<Kernel>& library) {
  library.push_back(define("top_k", top_k_kernel, {"x", {"k", 1}}));
}

}  // namespace kiln::kernels
