#include "kernels/gemm.h"

#include "kernels/gemm/product.h"
#include "kernels/map.h"

namespace kiln::kernels {
namespace {

/// x[batches, rows, K], copied if asynchronous copies or tensor cores cannot read it as it is.
Tensor readable(const Tensor& x, DType input) {
  const bool reads_shared = target().wgmma || target().tensor_memory;
  const bool any_order = !reads_shared || input == f32 || (size_of(input) > 1 && input != tf32);
  const bool along_k = !any_order || !x.is_contiguous(1);
  if (x.dtype() == input && suits_async_copies(x) && x.is_contiguous(along_k ? 2 : 1)) return x;
  const Tensor from = along_k ? x : x.transpose();
  const Tensor to = workspace({from.dim(0), from.dim(1), cdiv(from.dim(2), 64) * 64}, input)
                        .slice(2, 0, from.dim(2));
  map_elements({from}, {to}, [](const Values& v) { return v; });
  return along_k ? to : to.transpose();
}

}  // namespace

void gemm(Tensor a, Tensor b, DType input, const Epilogue& epilogue, bool mixes_columns) {
  const Value batches = broadcast_shapes({a.dim(0)}, {b.dim(0)})[0], depth = a.dim(2);
  const Value shares_b = b.dim(0) != batches;
  a = readable(a, input).broadcast_to({batches, a.dim(1), depth});
  b = readable(b.transpose(), input).transpose().broadcast_to({batches, b.dim(1), b.dim(2)});
  const Tiling t = choose_product_tiling(a.dim(1), b.dim(2), depth, input,
                                         {.turns = true,
                                          .split = true,
                                          .transposed = true,
                                          .batches = batches,
                                          .mixes_columns = mixes_columns,
                                          .any_cluster_axis = true,
                                          .a_along_k = a.is_contiguous(2),
                                          .b_along_k = b.is_contiguous(1)});
  const Workload sizes{
      .m = a.dim(1), .n = b.dim(2), .k = depth, .input = input, .batches = batches};
  // Where one row of tiles is all that reads `b`, that should not push `a` out of L2.
  const int64_t rows =
      t.transposed ? t.n * t.blocks_along(ClusterAxis::n) : t.m * t.blocks_along(ClusterAxis::m);
  const bool reads_once = choose_or(a.dim(1) <= rows && !shares_b, rows <= 64);
  if (t.transposed) a = std::exchange(b, a.transpose()).transpose();
  const Cache once = reads_once ? Cache::streaming : Cache::standard;
  const AccessOptions left{.cache = t.transposed ? once : Cache::standard},
      right{.cache = t.transposed ? Cache::standard : once};
  const auto product = [&](const TileWork& w) -> Value {
    Var acc = zeros({t.m, t.n}, sum_type(input));
    for (Value k : range(w.first_step, w.end_step)) {
      const Value x = load(a.tile({t.m, t.k}, {w.batch, w.row, k}), left);
      acc = mma(x, load(b.tile({t.k, t.n}, {w.batch, k, w.column}), right), acc);
    }
    return acc;
  };
  launch_product(t, sizes, product, epilogue);
}

}  // namespace kiln::kernels
