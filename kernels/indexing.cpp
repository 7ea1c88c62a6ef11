#include <algorithm>
#include <bit>

#include "kiln/kernels/common.h"
#include "kiln/kernels/families.h"

namespace kiln::kernels {
namespace {

/// y[..., :] = weight[indices[...], :]. An index that names no row gives zeros.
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
  });
  return y;
}

/// The k greatest elements of the last axis, greatest first, and their indices. The best so far
/// start as the first k, and stand before each further chunk, so that earlier elements win ties.
void top_k_kernel(Tensor x, int k) {
  constexpr int most = 1024;
  require(x.rank() > 0, "x needs an axis to choose from");
  require(k >= 0 && k <= most, "k must be from 0 to 1024");
  require(k <= x.dim(-1), "k is greater than the last extent");
  Values shape = x.shape();
  shape.back() = k;
  const Tensor values = output(shape, x.dtype()), indices = output(shape, i64);
  if (k == 0) return;
  const int64_t width =
      std::bit_ceil<uint64_t>(std::max<int64_t>(2 * k, choose_extent(x.dim(-1), most)));
  const Shape best_shape = {std::max<int64_t>(most / width, 1), k},
              chunk_shape = {best_shape[0], width - k};
  const auto as_matrix = [](const Tensor& tensor) {
    return tensor.merge_axes(0, tensor.rank() - 1);
  };
  const Tensor matrix = as_matrix(x);
  launch({.grid = cdiv(matrix.dim(0), best_shape[0]), .warps = 4}, [&] {
    const Value row = block() * best_shape[0];
    Var best = load(matrix.window(best_shape, {row, 0}));
    Var places = broadcast_to(cast(iota(best_shape, 1), index_type()), best_shape);
    for (Value start : range(k, maximum(x.dim(-1), k + 1), chunk_shape[1])) {
      const Value chunk =
          load(matrix.window(chunk_shape, {row, start}), {.padding = lowest(x.dtype())});
      // Late in a long row most chunks have nothing to offer. NaN fails the test, and so enters.
      for (auto _ : when(start == k || !all(chunk <= slice(best, 1, k - 1, 1)))) {
        const Sorted top = top_k(concatenate({best, chunk}, 1), k);
        best = top.values;
        places = where(top.indices < k, take_along_axis(places, top.indices, 1),
                       start + top.indices - k);
      }
    }
    store(as_matrix(values).window(best_shape, {row, 0}), best);
    store(as_matrix(indices).window(best_shape, {row, 0}), cast(places, i64));
  });
}

}  // namespace

void add_indexing_kernels(std::vector<Kernel>& library) {
  library.push_back(define("embedding", embedding, {"indices", "weight"}));
  library.push_back(define("top_k", top_k_kernel, {"x", {"k", 1}}));
}

}  // namespace kiln::kernels
