// Plain kernels with no marks, for `tools/bench drafts`. Tensors of attention are
// [heads, length, size], and weights are [outputs, inputs].

#include <cmath>
#include <numbers>

#include "../../../dsl/kiln.h"
#include "../../../dsl/online_softmax.h"

namespace kiln::test {
namespace {

/// Causal and with no softmax, a chunk at a time. A state sums the chunks before.
Tensor linear_attention(Tensor q, Tensor k, Tensor v) {
  const int64_t d = specialize(q.dim(2)), c = 64, e = tunable("e", {64, 128});
  Tensor out = output(v.shape(), v.dtype());
  launch({.grid = {cdiv(v.dim(2), e), q.dim(0)}}, [&] {
    const Value part = block(0), head = block(1);
    Var state = zeros({d, e}, f32);
    for (const Value& j : range(cdiv(q.dim(1), c))) {
      const Value queries = load(q.tile({c, d}, {head, j, 0}));
      const Value keys = transpose(load(k.tile({c, d}, {head, j, 0})));
      const Value values = load(v.tile({c, e}, {head, j, part}));
      const Value scores = where(iota({c, c}, 0) >= iota({c, c}, 1), mma(queries, keys), 0);
      const Value earlier = mma(queries, cast(state, v.dtype()));
      store(out.tile({c, e}, {head, j, part}),
            cast(mma(cast(scores, v.dtype()), values, earlier), v.dtype()));
      state = mma(keys, values, state);
    }
  });
  return out;
}

/// Tile i of 128 queries sees the first `counts[i]` tiles of keys in `lists[i]`.
Tensor sparse_attention(Tensor q, Tensor k, Tensor v, Tensor lists, Tensor counts) {
  const int64_t d = specialize(q.dim(2)), m = 128;
  Tensor out = output(q.shape(), q.dtype());
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}}, [&] {
    const Value i = block(0), head = block(1), queries = load(q.tile({m, d}, {head, i, 0}));
    OnlineSoftmax softmax(m, {std::numbers::log2e / std::sqrt(d)});
    Var acc = zeros({m, d}, f32);
    for (const Value& step : range(load(counts[i]))) {
      const Value j = load(lists[i][step]);
      const Value s = mma(queries, transpose(load(k.tile({m, d}, {head, j, 0}))));
      acc *= softmax.make_room_quickly(s);
      acc = mma(cast(softmax.weigh(s), v.dtype()), v.tile({m, d}, {head, j, 0}), acc);
    }
    store(out.tile({m, d}, {head, i, 0}), cast(acc * softmax.normaliser(), q.dtype()));
  });
  return out;
}

/// Attention's gradients of k and v. `lse` is in base 2, and `delta` is each row of grad times out.
void key_gradients(Tensor q, Tensor k, Tensor v, Tensor grad, Tensor lse, Tensor delta) {
  const int64_t d = specialize(q.dim(2)), n = 128, m = tunable("m", {64, 32, 128});
  const double scale = 1 / std::sqrt(d);
  const Tensor dk = output(k.shape(), k.dtype()), dv = output(v.shape(), v.dtype());
  launch({.grid = {cdiv(k.dim(1), n), k.dim(0)}}, [&] {
    const Value head = block(1);
    const auto own = [&](const Tensor& x) { return x.tile({n, d}, {head, block(0), 0}); };
    const Value keys = load(own(k)), values = load(own(v));
    Var for_k = zeros({n, d}, f32), for_v = zeros({n, d}, f32);
    for (const Value& i : range(cdiv(q.dim(1), m))) {
      const Value queries = load(q.tile({m, d}, {head, i, 0})),
                  g = load(grad.tile({m, d}, {head, i, 0}));
      const Value p = exp2(mma(keys, transpose(queries)) * (scale * std::numbers::log2e) -
                               load(lse.tile({m}, {head, i})),
                           fast);
      for_v = mma(cast(p, g.dtype()), g, for_v);
      const Value slope = p * (mma(values, transpose(g)) - load(delta.tile({m}, {head, i})));
      for_k = mma(cast(slope, g.dtype()), queries, for_k);
    }
    store(own(dk), cast(for_k * scale, k.dtype()));
    store(own(dv), cast(for_v, v.dtype()));
  });
}

/// Tile `step` of the rows that start at tile `index`, for the right side of a product.
Value weights_at(const Tensor& w, const Shape& shape, const Value& index, const Value& step) {
  return transpose(load(w.tile(shape, {index, step})));
}

/// x w' + (x down') up', for a `down` of few rows.
Tensor lora(Tensor x, Tensor w, Tensor down, Tensor up) {
  const int64_t rank = specialize(down.dim(0)), m = 128, n = tunable("n", {256, 128});
  Tensor y = output({x.dim(0), w.dim(0)}, x.dtype());
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    Var acc = zeros({m, n}, f32), low = zeros({m, rank}, f32);
    for (const Value& k : range(cdiv(x.dim(1), 64))) {
      const Value rows = load(x.tile({m, 64}, {block(0), k}));
      acc = mma(rows, weights_at(w, {n, 64}, block(1), k), acc);
      low = mma(rows, weights_at(down, {rank, 64}, 0, k), low);
    }
    acc = mma(cast(low, x.dtype()), weights_at(up, {n, rank}, block(1), 0), acc);
    store(y.tile({m, n}, {block(0), block(1)}), cast(acc, y.dtype()));
  });
  return y;
}

/// With a scale for each row of x and of w.
Tensor int8_linear(Tensor x, Tensor w, Tensor x_scales, Tensor w_scales) {
  const int64_t m = 128, n = tunable("n", {256, 128});
  Tensor y = output({x.dim(0), w.dim(0)}, bf16);
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    Var acc = zeros({m, n}, i32);
    for (const Value& k : range(cdiv(x.dim(1), 128)))
      acc = mma(x.tile({m, 128}, {block(0), k}), weights_at(w, {n, 128}, block(1), k), acc);
    const Value scales =
        expand_dims(load(x_scales.tile({m}, {block(0)})), 1) * load(w_scales.tile({n}, {block(1)}));
    store(y.tile({m, n}, {block(0), block(1)}), cast(cast(acc, f32) * scales, bf16));
  });
  return y;
}

/// With a scale for each 128 of a row of x, as [inputs / 128, rows], and for each 128 by 128 of w.
Tensor fp8_linear(Tensor x, Tensor w, Tensor x_scales, Tensor w_scales) {
  const int64_t m = 128;
  Tensor y = output({x.dim(0), w.dim(0)}, bf16);
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), m)}, .warps = 8}, [&] {
    Var acc = zeros({m, m}, f32);
    for (const Value& k : range(cdiv(x.dim(1), m))) {
      const Value scales = load(x_scales.tile({m}, {k, block(0)})) * load(w_scales[block(1)][k]);
      acc += mma(x.tile({m, m}, {block(0), k}), weights_at(w, {m, m}, block(1), k)) *
             expand_dims(scales, 1);
    }
    store(y.tile({m, m}, {block(0), block(1)}), cast(acc, bf16));
  });
  return y;
}

/// silu(x gate') times x up'.
Tensor gated_linear(Tensor x, Tensor gate, Tensor up) {
  const int64_t m = 128, n = 128;
  Tensor y = output({x.dim(0), up.dim(0)}, x.dtype());
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    Var g = zeros({m, n}, f32), u = zeros({m, n}, f32);
    for (const Value& k : range(cdiv(x.dim(1), 64))) {
      const Value rows = load(x.tile({m, 64}, {block(0), k}));
      g = mma(rows, weights_at(gate, {n, 64}, block(1), k), g);
      u = mma(rows, weights_at(up, {n, 64}, block(1), k), u);
    }
    store(y.tile({m, n}, {block(0), block(1)}),
          cast(divide(g * u, 1 + exp(-g, fast), fast), y.dtype()));
  });
  return y;
}

/// The log of the sum of exp(x w') over each 1024 rows of w: a loss that keeps no logits.
Tensor partial_losses(Tensor x, Tensor w) {
  const int64_t m = 128, n = tunable("n", {256, 128}), span = 1024;
  require(w.dim(0) % span == 0, "the rows of w must be a multiple of 1024");
  Tensor y = output({w.dim(0) / span, x.dim(0)}, f32);
  launch({.grid = {cdiv(x.dim(0), m), y.dim(0)}}, [&] {
    Var top = full({m, 1}, -infinity, f32), total = zeros({m, 1}, f32);
    for (const Value& j : range(span / n)) {
      Var logits = zeros({m, n}, f32);
      for (const Value& k : range(cdiv(x.dim(1), 64)))
        logits = mma(x.tile({m, 64}, {block(0), k}),
                     weights_at(w, {n, 64}, block(1) * (span / n) + j, k), logits);
      const Value higher = maximum(top, max(logits, 1, keep_dims));
      total = total * exp(top - higher, fast) + sum(exp(logits - higher, fast), 1, keep_dims);
      top = higher;
    }
    store(y.tile({m}, {block(1), block(0)}), reshape(top + log(total), {m}));
  });
  return y;
}

const std::vector<Kernel> kernels{
    define("linear_attention", linear_attention, {"q", "k", "v"}),
    define("sparse_attention", sparse_attention, {"q", "k", "v", "lists", "counts"}),
    define("key_gradients", key_gradients, {"q", "k", "v", "grad", "lse", "delta"}),
    define("lora", lora, {"x", "w", "down", "up"}),
    define("int8_linear", int8_linear, {"x", "w", "x_scales", "w_scales"}),
    define("fp8_linear", fp8_linear, {"x", "w", "x_scales", "w_scales"}),
    define("gated_linear", gated_linear, {"x", "gate", "up"}),
    define("partial_losses", partial_losses, {"x", "w"})};

}  // namespace
}  // namespace kiln::test
