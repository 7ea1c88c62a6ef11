// Plain kernels with no marks, for `tools/bench drafts`. Tensors of attention are
// [heads, length, size], and weights are [outputs, inputs]. Lengths are whole tiles.

#include <cmath>
#include <numbers>

#include "../../../dsl/kiln.h"
#include "../../../dsl/online_softmax.h"

namespace kiln::test {
namespace {

using std::numbers::log2e;

Value transposed(const Tensor& tile) { return transpose(load(tile)); }
Value as_column(const Tensor& vector) { return expand_dims(load(vector), 1); }

/// Causal linear attention of positive features, a chunk at a time. Each row's weights sum to 1.
Tensor linear_attention(Tensor q, Tensor k, Tensor v) {
  const int64_t d = specialize(q.dim(2)), c = 64;
  Tensor out = output(v.shape(), v.dtype());
  launch({.grid = q.dim(0)}, [&] {
    Var state = zeros({d, d}, f32), key_sums = zeros({d}, f32);
    for (const Value& j : range(cdiv(q.dim(1), c))) {
      const auto chunk = [&](const Tensor& x) { return x.tile({c, d}, {block(), j, 0}); };
      const Value queries = load(chunk(q)), keys = load(chunk(k)), values = load(chunk(v));
      const Value scores =
          where(iota({c, 1}, 0) >= iota({1, c}, 1), mma(queries, transpose(keys)), 0);
      const Value total =
          sum(scores, 1, keep_dims) + sum(cast(queries, f32) * key_sums, 1, keep_dims);
      const Value earlier = mma(queries, cast(state, v.dtype()));
      store(chunk(out), cast(mma(cast(scores, v.dtype()), values, earlier) / total, v.dtype()));
      state = mma(transpose(keys), values, state);
      key_sums += sum(cast(keys, f32), 0);
    }
  });
  return out;
}

/// Each 128 queries of a head see the blocks of 128 keys that `chosen` lists for them.
Tensor chosen_blocks(Tensor q, Tensor k, Tensor v, Tensor chosen) {
  const int64_t d = specialize(q.dim(2)), m = 128;
  Tensor out = output(q.shape(), q.dtype());
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}}, [&] {
    const Value i = block(0), head = block(1), queries = load(q.tile({m, d}, {head, i, 0}));
    OnlineSoftmax softmax(m, {log2e / std::sqrt(d)});
    Var acc = zeros({m, d}, f32);
    for (const Value& step : range(chosen.dim(2))) {
      const Value j = load(chosen[head][i][step]);
      const Value s = mma(queries, transposed(k.tile({m, d}, {head, j, 0})));
      acc *= softmax.make_room_quickly(s);
      acc = mma(cast(softmax.weigh(s), v.dtype()), v.tile({m, d}, {head, j, 0}), acc);
    }
    store(out.tile({m, d}, {head, i, 0}), cast(acc * softmax.normaliser(), q.dtype()));
  });
  return out;
}

/// Causal attention whose logits fall with distance, by a slope for each head (ALiBi).
Tensor sloped_attention(Tensor q, Tensor k, Tensor v, Tensor slopes) {
  const int64_t d = specialize(q.dim(2)), m = 128;
  Tensor out = output(q.shape(), q.dtype());
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}}, [&] {
    const Value i = block_count() - 1 - block(0), head = block(1);
    const Value queries = load(q.tile({m, d}, {head, i, 0})), slope = load(slopes[head]) * log2e;
    OnlineSoftmax softmax(m, {});
    Var acc = zeros({m, d}, f32);
    for (const Value& j : range(i + 1)) {
      // A softmax ignores what a whole row has in common, so the tile's first query stands for all.
      const Value key = (j - i) * m + iota({1, m}, 1);
      const Value products = mma(queries, transposed(k.tile({m, d}, {head, j, 0})));
      const Value s = where(key <= iota({m, 1}, 0),
                            products * (log2e / std::sqrt(d)) + cast(key, f32) * slope, -infinity);
      acc *= softmax.make_room_for(s);
      acc = mma(cast(softmax.weigh(s), v.dtype()), v.tile({m, d}, {head, j, 0}), acc);
    }
    store(out.tile({m, d}, {head, i, 0}), cast(acc * softmax.normaliser(), q.dtype()));
  });
  return out;
}

/// Causal attention's gradients of k and v. `lse` is in base 2, and `delta` is each row of grad
/// times out.
void key_gradients(Tensor q, Tensor k, Tensor v, Tensor grad, Tensor lse, Tensor delta) {
  const int64_t d = specialize(q.dim(2)), m = 64, n = 128;
  const double scale = 1 / std::sqrt(d);
  const Tensor dk = output(k.shape(), k.dtype()), dv = output(v.shape(), v.dtype());
  launch({.grid = {cdiv(k.dim(1), n), q.dim(0)}}, [&] {
    const Value j = block(0), head = block(1);
    const auto own = [&](const Tensor& x) { return x.tile({n, d}, {head, j, 0}); };
    const Value keys = load(own(k)), values = load(own(v));
    Var of_keys = zeros({n, d}, f32), of_values = zeros({n, d}, f32);
    for (const Value& i : range(j * n / m, cdiv(q.dim(1), m))) {
      const Value queries = load(q.tile({m, d}, {head, i, 0}));
      const Value g = load(grad.tile({m, d}, {head, i, 0}));
      const Value s = mma(keys, transpose(queries)) * (scale * log2e);
      const Value p = where(j * n + iota({n, 1}, 0) <= i * m + iota({1, m}, 1),
                            exp2(s - load(lse.tile({m}, {head, i})), fast), 0);
      const Value slope = p * (mma(values, transpose(g)) - load(delta.tile({m}, {head, i})));
      of_values = mma(cast(p, q.dtype()), g, of_values);
      of_keys = mma(cast(slope, q.dtype()), queries, of_keys);
    }
    store(own(dk), cast(of_keys * scale, k.dtype()));
    store(own(dv), cast(of_values, v.dtype()));
  });
}

/// A layer with a low-rank adapter, and a magnitude for each output (DoRA).
Tensor adapted_layer(Tensor x, Tensor w, Tensor down, Tensor up, Tensor magnitudes) {
  const int64_t rank = specialize(down.dim(0)), m = 128, n = 256;
  Tensor y = output({x.dim(0), w.dim(0)}, x.dtype());
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    const Value i = block(0), j = block(1);
    Var acc = zeros({m, n}, f32), low = zeros({m, rank}, f32);
    for (const Value& k : range(cdiv(x.dim(1), 64))) {
      const Value rows = load(x.tile({m, 64}, {i, k}));
      low = mma(rows, transposed(down.tile({rank, 64}, {0, k})), low);
      acc = mma(rows, transposed(w.tile({n, 64}, {j, k})), acc);
    }
    acc = mma(cast(low, x.dtype()), transposed(up.tile({n, rank}, {j, 0})), acc);
    store(y.tile({m, n}, {i, j}), cast(acc * load(magnitudes.tile({n}, {j})), y.dtype()));
  });
  return y;
}

/// A layer in int8, with a scale for each token and output. Its activations are int8 again.
Tensor int8_layer(Tensor x, Tensor w, Tensor x_scales, Tensor w_scales, Tensor bias) {
  const int64_t m = 128, n = 256;
  Tensor y = output({x.dim(0), w.dim(0)}, i8);
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    const Value i = block(0), j = block(1);
    Var sums = zeros({m, n}, i32);
    for (const Value& k : range(cdiv(x.dim(1), 128)))
      sums = mma(x.tile({m, 128}, {i, k}), transposed(w.tile({n, 128}, {j, k})), sums);
    const Value z =
        cast(sums, f32) * as_column(x_scales.tile({m}, {i})) * load(w_scales.tile({n}, {j})) +
        load(bias.tile({n}, {j}));
    store(y.tile({m, n}, {i, j}), cast(clamp(z, 0, 127) + 0.5, i8));
  });
  return y;
}

/// For each row of x, the cross entropy of picking the same row of y by their products (InfoNCE).
Tensor contrastive_loss(Tensor x, Tensor y) {
  const int64_t d = specialize(x.dim(1)), m = 128, n = 128;
  Tensor losses = output({x.dim(0)}, f32);
  launch({.grid = cdiv(x.dim(0), m)}, [&] {
    const Value rows = load(x.tile({m, d}, {block(), 0}));
    Var top = full({m}, -infinity, f32), total = zeros({m}, f32);
    for (const Value& j : range(cdiv(y.dim(0), n))) {
      const Value s = mma(rows, transposed(y.tile({n, d}, {j, 0}))) * log2e;
      const Value higher = maximum(top, max(s, 1));
      total = total * exp2(top - higher, fast) + sum(exp2(s - expand_dims(higher, 1), fast), 1);
      top = higher;
    }
    const Value own = sum(cast(rows, f32) * cast(load(y.tile({m, d}, {block(), 0})), f32), 1);
    store(losses.tile({m}, {block()}), (top + log2(total)) / log2e - own);
  });
  return losses;
}

/// stream + sigmoid(gate) * (x w'), as in a gated residual connection.
Tensor gated_update(Tensor x, Tensor w, Tensor gate, Tensor stream) {
  const int64_t m = 128, n = 128;
  Tensor y = output(stream.shape(), stream.dtype());
  launch({.grid = {cdiv(y.dim(0), m), cdiv(y.dim(1), n)}}, [&] {
    const Value i = block(0), j = block(1);
    const auto own = [&](const Tensor& t) { return cast(load(t.tile({m, n}, {i, j})), f32); };
    Var acc = zeros({m, n}, f32);
    for (const Value& k : range(cdiv(x.dim(1), 64)))
      acc = mma(x.tile({m, 64}, {i, k}), transposed(w.tile({n, 64}, {j, k})), acc);
    store(y.tile({m, n}, {i, j}), cast(own(stream) + sigmoid(own(gate), fast) * acc, y.dtype()));
  });
  return y;
}

const std::vector<Kernel> kernels{
    define("linear_attention", linear_attention, {"q", "k", "v"}),
    define("chosen_blocks", chosen_blocks, {"q", "k", "v", "chosen"}),
    define("sloped_attention", sloped_attention, {"q", "k", "v", "slopes"}),
    define("key_gradients", key_gradients, {"q", "k", "v", "grad", "lse", "delta"}),
    define("adapted_layer", adapted_layer, {"x", "w", "down", "up", "magnitudes"}),
    define("int8_layer", int8_layer, {"x", "w", "x_scales", "w_scales", "bias"}),
    define("contrastive_loss", contrastive_loss, {"x", "y"}),
    define("gated_update", gated_update, {"x", "w", "gate", "stream"})};

}  // namespace
}  // namespace kiln::test
