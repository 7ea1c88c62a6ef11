#include <cmath>
#include <numbers>

#include "dsl/online_softmax.h"
#include "kernels/attention/fp8.h"
#include "kernels/attention/problem.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

Tensor attend(Tensor q, Tensor k, Tensor v, bool causal) {
  const int64_t size = specialize(q.dim(3)), value_size = specialize(v.dim(3));
  const int64_t d = cdiv(size, 32) * 32, e = cdiv(value_size, 32) * 32;
  const bool narrow = std::max(d, e) <= (q.dtype() == f32 ? 64 : 128);
  const bool roomy = narrow && size_of(q.dtype()) == 2 && target().wgmma;
  const bool tall = roomy && e <= 128 && !choose(q.dim(2) <= (causal ? 2048 : 128));
  const int m = tall ? 192 : 64, n = tall ? 128 : narrow ? 64 : 32;
  const LogitScale scale({std::numbers::log2e / std::sqrt(size), v.dtype()});
  Tensor out = output({q.dim(0), q.dim(1), q.dim(2), v.dim(3)}, q.dtype());
  const Grid grid{cdiv(q.dim(2), m), q.dim(1), q.dim(0)};
  launch({.grid = grid, .warps = m / 16, .occupancy = roomy && !tall ? 2 : 1}, [&] {
    const Value i = block_count() - 1 - block(), h = block(1), b = block(2);
    const Value key_head = h / (q.dim(1) / k.dim(1));
    const Tensor keys = k[b][key_head], values = v[b][key_head];
    const Value queries = load(q.tile({m, d}, {b, h, i, 0})), row = i * m + iota({m, n}, 0);
    const Value end = causal ? minimum(k.dim(2), (i + 1) * m) : k.dim(2);
    // The four lanes that share a row of a product each keep their own part of its total.
    Var top = full({m, 1}, -infinity, f32), total = zeros({m, 4}, f32), acc = zeros({m, e}, f32);
    const auto step = [&](const Value& j, const Value& masks) {
      Var s = mma(queries, transpose(load(keys.tile({n, d}, {j, 0}))));
      for (auto _ : when(masks))
        s = where(j * n + iota({m, n}, 1) < (causal ? minimum(end, row + 1) : end), s, -infinity);
      const Value higher = maximum(top, max(s, 1, keep_dims)), by = scale.factor_for(higher);
      const Value level = multiply(higher, by, {}), p = exp2(s * by - level, fast);
      const Value factor = exp2(multiply(top, by, {}) - level, fast);
      top = higher;
      total = total * factor + sum(reshape(p, {m, -1, 4, 2}), {1, 3});
      acc *= factor;
      acc = detail::add_product(cast(p, v.dtype()), load(values.tile({n, e}, {j, 0})), acc);
    };
    const Value whole = (causal ? minimum(end, i * m) : end) / n;
    // A loop of its own spares the whole tiles a branch, where there are registers for two loops.
    if (roomy)
      for (Value j : range(whole)) step(j, false);
    for (Value j : range(roomy ? whole : 0, cdiv(end, n))) step(j, roomy ? true : j >= whole);
    const Value result = acc * where(end > 0, divide(1, sum(total, 1, keep_dims), fast), 0);
    store(out.tile({m, e}, {b, h, i, 0}), cast(result, q.dtype()));
  });
  return out;
}

/// With the library's checks of the arguments.
Tensor attention_plain(Tensor q, Tensor k, Tensor v, bool causal) {
  detail::Problem(q, k, v, {.causal = causal}).declare_work(2, 1);
  return attend(q, k, v, causal);
}

}  // namespace

void add_attention_plain_kernels(std::vector<Kernel>& library) {
  library.push_back(define("attention_plain", attention_plain, {"q", "k", "v", {"causal", false}}));
}

}  // namespace kiln::kernels
