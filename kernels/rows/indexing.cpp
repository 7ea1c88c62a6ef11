#include <algorithm>
#include <bit>

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

constexpr int most_k = 1024;

/// y[..., :] = weight[indices[...], :].
Tensor embedding(Tensor indices, Tensor weight) {
  require(is_integer(indices.dtype()), "indices must hold integers");
  require(weight.rank() == 2, "weight must be a matrix");
  Values shape = indices.shape();
  shape.push_back(weight.dim(1));
  Tensor y = output(shape, weight.dtype());
  work(0, cast(y.numel(), i64) * 2 * size_of(y.dtype()));
  const int64_t elements = 8192 / std::max(size_of(weight.dtype()), 2);
  const int64_t columns = std::bit_ceil<uint64_t>(choose_extent(weight.dim(1), elements));
  const int64_t rows = elements / columns;
  launch({.grid = {cdiv(indices.numel(), rows), cdiv(weight.dim(1), columns)}, .warps = 4}, [&] {
    const Value picks = load(indices.flatten().tile({rows}, {block(0)}));
    store(y.merge_axes(0, y.rank() - 1).tile({rows, columns}, {block(0), block(1)}),
          load(weight.tile({1, columns}, {0, block(1)}).take(0, picks)));
    check(picks >= 0 && picks < weight.dim(0), "index {} is out of range: weight has {} rows",
          {picks, weight.dim(0)});
  });
  return y;
}

Tensor as_matrix(const Tensor& tensor) { return tensor.merge_axes(0, tensor.rank() - 1); }

/// The best so far start as the first k, and are sorted with each further chunk. They stand before
/// it, so that earlier elements win ties.
void top_k_by_sorting(const Tensor& x, int k, const Tensor& values, const Tensor& indices) {
  const int64_t width =
      std::bit_ceil<uint64_t>(std::max<int64_t>(int64_t{2} * k, choose_extent(x.dim(1), most_k)));
  const Shape best_shape = {std::max<int64_t>(most_k / width, 1), k},
              chunk_shape = {best_shape[0], width - k};
  launch({.grid = cdiv(x.dim(0), best_shape[0]), .warps = 4}, [&] {
    const Value row = block() * best_shape[0];
    Var best = load(x.window(best_shape, {row, 0}));
    Var places = broadcast_to(cast(iota(best_shape, 1), index_type()), best_shape);
    for (Value start : range(k, maximum(x.dim(1), k + 1), chunk_shape[1])) {
      const Value chunk = load(x.window(chunk_shape, {row, start}), {.padding = lowest(x.dtype())});
      // Late in a long row most chunks have nothing to offer. NaN fails the test, and so enters.
      for (auto _ : when(start == k || !all(chunk <= slice(best, 1, k - 1, 1)))) {
        const Sorted top = top_k(concatenate({best, chunk}, 1), k);
        best = top.values;
        places = where(top.indices < k, take_along_axis(places, top.indices, 1),
                       start + top.indices - k);
      }
    }
    store(values.window(best_shape, {row, 0}), best);
    store(indices.window(best_shape, {row, 0}), cast(places, i64));
  });
}

/// The best elements of a row so far, greatest first.
struct Leaders {
  Leaders(int k, DType type)
      : best(full({k}, lowest(type), type)), places(full({k}, nowhere, index_type())) {}

  Value excludes(const Value& top) const { return all(top <= best && places != nowhere); }

  /// Takes the greatest element out of the tile for as long as it replaces the worst of the best.
  void pick_from(const Tensor& tile) {
    const int64_t k = best.shape()[0];
    const Value slot = arange(k);
    Var chunk = widen(load(tile, {.padding = lowest(tile.dtype())}));
    Var unused = where(valid(tile), coords(tile, 0), nowhere);
    for (auto _ : loop()) {
      const Value top = max(chunk);
      leave_if(excludes(top));
      const Value place = min(where(chunk == top || isnan(chunk), unused, nowhere));
      const Value rank = sum(keep_greater({best, places}, {top, place})[1] == places);
      leave_if(rank == k);
      const Value from = slot - (slot > rank);
      best = where(slot == rank, top, take_along_axis(best, from, 0));
      places = where(slot == rank, place, take_along_axis(places, from, 0));
      chunk = where(unused == place, lowest(chunk.dtype()), chunk);
      unused = where(unused == place, nowhere, unused);
    }
  }

  const Value nowhere = highest(index_type());
  Var best, places;
};

/// Most chunks have nothing to offer. The others are read again in parts, which makes picks cheap.
void top_k_by_picking(const Tensor& x, int k, const Tensor& values, const Tensor& indices) {
  constexpr int64_t width = 1024, part = 256;
  launch({.grid = x.dim(0), .warps = 1}, [&] {
    Leaders leaders(k, arithmetic_type(x.dtype()));
    for (Value first : range(0, x.dim(1), width)) {
      const Value chunk = load(x.window({width}, {block(), first}), {.padding = lowest(x.dtype())});
      for (auto _ : when(!leaders.excludes(widen(max(chunk)))))
        for (Value i : range(width / part))
          leaders.pick_from(x.window({part}, {block(), first + i * part}));
    }
    store(values.tile({k}, {block(), 0}), cast(leaders.best, values.dtype()));
    store(indices.tile({k}, {block(), 0}), cast(leaders.places, i64));
  });
}

/// The k greatest elements of the last axis, greatest first, and their indices.
void top_k_kernel(Tensor x, int k) {
  require(x.rank() > 0, "x needs an axis to choose from");
  require(k >= 0 && k <= most_k, "k must be from 0 to 1024");
  require(k <= x.dim(-1), "k is greater than the last extent");
  Values shape = x.shape();
  shape.back() = k;
  const Tensor values = output(shape, x.dtype()), indices = output(shape, i64);
  if (k == 0) return;
  const bool few_of_many = k <= 32 && choose(x.dim(-1) > 512);
  (few_of_many ? top_k_by_picking : top_k_by_sorting)(as_matrix(x), k, as_matrix(values),
                                                      as_matrix(indices));
}

}  // namespace

void add_indexing_kernels(std::vector<Kernel>& library) {
  library.push_back(define("embedding", embedding, {"indices", "weight"}));
  library.push_back(define("top_k", top_k_kernel, {"x", {"k", 1}}));
}

}  // namespace kiln::kernels
