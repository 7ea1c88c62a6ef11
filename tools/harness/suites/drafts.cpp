// Plain kernels with no marks, for `tools/bench drafts`. Tensors of attention are
// [heads, length, size], and weights are [outputs, inputs].

#include <cmath>
#include <numbers>

#include "../../../dsl/kiln.h"
#include "../../../dsl/online_softmax.h"

namespace kiln::test {
namespace {

/// Linear attention that forgets, a chunk at a time. Each head's decay is in base 2.
Tensor retention(Tensor q, Tensor k, Tensor v, Tensor decays) {
  const int64_t d = specialize(q.dim(2)), c = 64, e = 64;
  Tensor out = output(v.shape(), v.dtype());
  launch({.grid = {cdiv(v.dim(2), e), q.dim(0)}}, [&] {
    const Value part = block(0), head = block(1), decay = load(decays[head]);
    const auto after = [&](const Value& steps) { return exp2(cast(steps, f32) * decay, fast); };
    const Value row = iota({c, 1}, 0), gap = row - iota({1, c}, 1);
    const Value fading = where(gap >= 0, after(gap), 0);
    Var state = zeros({d, e}, f32);
    for (const Value& j : range(cdiv(q.dim(1), c))) {
      const Value queries = load(q.tile({c, d}, {head, j, 0}));
      const Value keys = transpose(load(k.tile({c, d}, {head, j, 0})));
      const Value values = load(v.tile({c, e}, {head, j, part}));
      const Value scores = cast(mma(queries, keys) * fading, v.dtype());
      const Value earlier = mma(queries, cast(state, v.dtype())) * after(row + 1);
      store(out.tile({c, e}, {head, j, part}), cast(mma(scores, values, earlier), v.dtype()));
      const Value faded = cast(cast(values, f32) * after(c - 1 - row), v.dtype());
      state = mma(keys, faded, state * after(c));
    }
  });
  return out;
}

/// A query sees the keys up to its own in the first block of 128, and in the last `blocks`.
Tensor local_attention(Tensor q, Tensor k, Tensor v, int64_t blocks) {
  const int64_t d = specialize(q.dim(2)), m = 128;
  Tensor out = output(q.shape(), q.dtype());
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}}, [&] {
    const Value i = block(0), head = block(1), queries = load(q.tile({m, d}, {head, i, 0}));
    const Value first = maximum(i - blocks, 0);
    OnlineSoftmax softmax(m, {std::numbers::log2e / std::sqrt(d)});
    Var acc = zeros({m, d}, f32);
    for (const Value& step : range(first, i + 1)) {
      const Value j = where(step == first, 0, step);
      const Value s = where(j * m + iota({1, m}, 1) <= i * m + iota({m, 1}, 0),
                            mma(queries, transpose(load(k.tile({m, d}, {head, j, 0})))), -infinity);
      acc *= softmax.make_room_quickly(s);
      acc = mma(cast(softmax.weigh(s), v.dtype()), v.tile({m, d}, {head, j, 0}), acc);
    }
    store(out.tile({m, d}, {head, i, 0}), cast(acc * softmax.normaliser(), q.dtype()));
  });
  return out;
}

/// With a bias for each query and key, which all heads share.
Tensor biased_attention(Tensor q, Tensor k, Tensor v, Tensor bias) {
  const int64_t d = specialize(q.dim(2)), m = 128, n = 64;
  Tensor out = output(q.shape(), q.dtype());
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}}, [&] {
    const Value i = block(0), head = block(1), queries = load(q.tile({m, d}, {head, i, 0}));
    OnlineSoftmax softmax(m, {std::numbers::log2e});
    Var acc = zeros({m, d}, f32);
    for (const Value& j : range(cdiv(k.dim(1), n))) {
      const Value products = mma(queries, transpose(load(k.tile({n, d}, {head, j, 0}))));
      const Value s = products * (1 / std::sqrt(d)) + cast(load(bias.tile({m, n}, {i, j})), f32);
      acc *= softmax.make_room_quickly(s);
      acc = mma(cast(softmax.weigh(s), v.dtype()), v.tile({n, d}, {head, j, 0}), acc);
    }
    store(out.tile({m, d}, {head, i, 0}), cast(acc * softmax.normaliser(), q.dtype()));
  });
  return out;
}

/// Attention's gradient of q. `lse` is in base 2, and `delta` is each row of grad times out.
Tensor query_gradient(Tensor q, Tensor k, Tensor v, Tensor grad, Tensor lse, Tensor delta) {
  const int64_t d = specialize(q.dim(2)), m = 128, n = 64;
  const double scale = 1 / std::sqrt(d);
  Tensor dq = output(q.shape(), q.dtype());
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}}, [&] {
    const Value i = block(0), head = block(1);
    const auto own = [&](const Tensor& x) { return x.tile({m, d}, {head, i, 0}); };
    const auto column = [&](const Tensor& x) {
      return expand_dims(load(x.tile({m}, {head, i})), 1);
    };
    const Value queries = load(own(q)), g = load(own(grad)), level = column(lse),
                mean = column(delta);
    Var acc = zeros({m, d}, f32);
    for (const Value& j : range(cdiv(k.dim(1), n))) {
      const Value keys = load(k.tile({n, d}, {head, j, 0}));
      const Value p =
          exp2(mma(queries, transpose(keys)) * (scale * std::numbers::log2e) - level, fast);
      const Value slope = p * (mma(g, transpose(load(v.tile({n, d}, {head, j, 0})))) - mean);
      acc = mma(cast(slope, k.dtype()), keys, acc);
    }
    store(own(dq), cast(acc * scale, q.dtype()));
  });
  return dq;
}

/// x w' + low up', where each 128 rows choose one of the `ups`.
Tensor adapters(Tensor x, Tensor w, Tensor low, Tensor ups, Tensor choices) {
  const int64_t rank = specialize(low.dim(1)), m = 128, n = 256;
  Tensor y = output({x.dim(0), w.dim(0)}, x.dtype());
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    const Value i = block(0), j = block(1);
    const Value up = load(ups.tile({n, rank}, {load(choices[i]), j, 0}));
    Var acc = mma(low.tile({m, rank}, {i, 0}), transpose(up));
    for (const Value& k : range(cdiv(x.dim(1), 64)))
      acc = mma(x.tile({m, 64}, {i, k}), transpose(load(w.tile({n, 64}, {j, k}))), acc);
    store(y.tile({m, n}, {i, j}), cast(acc, y.dtype()));
  });
  return y;
}

/// Each 128 of a row of x or of w have a scale. Scales are [inputs / 128, rows].
Tensor int8_groups(Tensor x, Tensor w, Tensor x_scales, Tensor w_scales) {
  const int64_t m = 128;
  Tensor y = output({x.dim(0), w.dim(0)}, bf16);
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), m)}}, [&] {
    const Value i = block(0), j = block(1);
    Var acc = zeros({m, m}, f32);
    for (const Value& k : range(cdiv(x.dim(1), m))) {
      const Value sums = mma(x.tile({m, m}, {i, k}), transpose(load(w.tile({m, m}, {j, k}))));
      acc += cast(sums, f32) * expand_dims(load(x_scales.tile({m}, {k, i})), 1) *
             load(w_scales.tile({m}, {k, j}));
    }
    store(y.tile({m, m}, {i, j}), cast(acc, bf16));
  });
  return y;
}

/// The cross entropy's gradient of the logits x w', which are never stored.
Tensor logit_gradient(Tensor x, Tensor w, Tensor lse, Tensor targets) {
  const int64_t m = 128, n = 128;
  Tensor y = output({x.dim(0), w.dim(0)}, x.dtype());
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    const Value i = block(0), j = block(1);
    const auto column = [&](const Tensor& t) { return expand_dims(load(t.tile({m}, {i})), 1); };
    Var logits = zeros({m, n}, f32);
    for (const Value& k : range(cdiv(x.dim(1), 64)))
      logits = mma(x.tile({m, 64}, {i, k}), transpose(load(w.tile({n, 64}, {j, k}))), logits);
    const Value p = exp(logits - column(lse), fast);
    store(y.tile({m, n}, {i, j}),
          cast(where(j * n + iota({1, n}, 1) == column(targets), p - 1, p), y.dtype()));
  });
  return y;
}

/// Two narrow layers with a squared ReLU between them, whose activations stay on the chip.
Tensor fused_layers(Tensor x, Tensor up, Tensor down) {
  const int64_t d = specialize(x.dim(1)), m = 128, n = 64;
  Tensor y = output(x.shape(), x.dtype());
  launch({.grid = cdiv(x.dim(0), m)}, [&] {
    const Value rows = load(x.tile({m, d}, {block(), 0}));
    Var acc = zeros({m, d}, f32);
    for (const Value& j : range(cdiv(up.dim(0), n))) {
      const Value hidden = maximum(mma(rows, transpose(load(up.tile({n, d}, {j, 0})))), 0);
      acc = mma(cast(hidden * hidden, x.dtype()), transpose(load(down.tile({d, n}, {0, j}))), acc);
    }
    store(y.tile({m, d}, {block(), 0}), cast(acc, y.dtype()));
  });
  return y;
}

const std::vector<Kernel> kernels{
    define("retention", retention, {"q", "k", "v", "decays"}),
    define("local_attention", local_attention, {"q", "k", "v", {"blocks", 8}}),
    define("biased_attention", biased_attention, {"q", "k", "v", "bias"}),
    define("query_gradient", query_gradient, {"q", "k", "v", "grad", "lse", "delta"}),
    define("adapters", adapters, {"x", "w", "low", "ups", "choices"}),
    define("int8_groups", int8_groups, {"x", "w", "x_scales", "w_scales"}),
    define("logit_gradient", logit_gradient, {"x", "w", "lse", "targets"}),
    define("fused_layers", fused_layers, {"x", "up", "down"})};

}  // namespace
}  // namespace kiln::test
