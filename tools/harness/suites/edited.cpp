// The kernel that `tools/bench latency` edits. Its twin is in peers/triton_attention.py.

#include <kiln/kiln.h>

#include <cmath>

using namespace kiln;

Tensor attention(Tensor q, Tensor k, Tensor v) {
  constexpr int64_t m = 128, n = 128;
  const int64_t size = specialize(q.dim(2));
  const double scale = 1.4426950408889634 / std::sqrt(size);
  Tensor out = output(q.shape(), q.dtype());
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}, .warps = 8}, [&] {
    const Value i = block(0), head = block(1);
    const Value queries = load(q.tile({m, size}, {head, i, 0}));
    Var top = full({m, 1}, -infinity, f32), total = zeros({m, 1}, f32);
    Var acc = zeros({m, size}, f32);
    for (Value j : range(i + 1)) {
      Var scores = mma(queries, transpose(load(k.tile({n, size}, {head, j, 0}))));
      for (auto _ : when(j == i))
        scores = where(iota({m, 1}, 0) >= iota({1, n}, 1), scores, -infinity);
      const Value higher = maximum(top, max(scores, 1, keep_dims) * scale);
      const Value weights = exp2(scores * scale - higher, fast), factor = exp2(top - higher, fast);
      top = higher;
      total = total * factor + sum(weights, 1, keep_dims);
      acc = mma(cast(weights, v.dtype()), load(v.tile({n, size}, {head, j, 0})), acc * factor);
    }
    store(out.tile({m, size}, {head, i, 0}), cast(acc * (1 / total), q.dtype()));
  });
  return out;
}

const Kernel kernel = define("attention", attention, {"q", "k", "v"});
