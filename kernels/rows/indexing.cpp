#include <algorithm>
#include <bit>

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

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

}  // namespace

void add_indexing_kernels(std::vector<Kernel>& library) {
  library.push_back(define("embedding", embedding, {"indices", "weight"}));
}

}  // namespace kiln::kernels
