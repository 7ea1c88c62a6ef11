#include <numbers>

#include "kiln/kernels/attention_gradients.h"
#include "kiln/kernels/common.h"
#include "kiln/kernels/families.h"

namespace kiln::kernels {

using namespace detail;

Backward::Backward(const Problem& problem, const Tensor& given, bool deterministic)
    : p(problem), grad(given), type(given.dtype()) {
  const int64_t size = std::max(p.key_size, p.value_size), bytes = size * size_of(type);
  warpgroups = p.suits_warpgroups() && has_aligned_rows(grad);
  if (warpgroups) {
    rows = size <= 64 && !p.options.score ? 128 : 64;
    // A slope takes as many registers as the weights.
    keys = size <= (p.options.score_slope ? 64 : 128) ? 128 : 64;
  } else {
    rows = bytes <= 256 ? 32 : 16;
    keys = bytes <= 256 ? 64 : bytes <= 512 ? 32 : 16;
  }
  // With fewer keys in a block, adding would swamp L2.
  adds = keys == 128 && !deterministic && p.key_size % 64 == 0;
  tiles = p.tile_count(p.q, rows);
  statistics = workspace({p.q.dim(0), p.q.dim(1), tiles, 2 * rows}, f32);
  if (adds) sums = workspace({p.q.dim(0), p.q.dim(1), tiles * sum_lines(), 128}, f32);
}

Value Backward::as_lines(const Value& sums) {
  return reshape(permute(reshape(sums, {4, 2, 8, -1, 4, 2}), {3, 0, 2, 4, 1, 5}), {-1, 128});
}

Value Backward::from_lines(const Value& lines) const {
  const Value digits = reshape(lines, {rows / 64, -1, 4, 8, 4, 2, 2});
  return reshape(permute(digits, {0, 2, 5, 3, 1, 4, 6}), {rows, -1});
}

Value Backward::weights(const Scoring& scoring, const Value& products, const Value& query,
                        const Value& key, const Value& at_edge, const Value& level) const {
  const Value logits = scoring.masked(scoring.logits(products, query, key), query, key, at_edge);
  return exp2(logits * log2_scale(p.options) - level, math_for(type));
}

Value Backward::gains(const Scoring& scoring, const Value& products, const Value& query,
                      const Value& key, const Value& weights) const {
  const auto& slope = p.options.score_slope;
  return slope ? weights * slope(products * p.options.scale, scoring.place(query, key)) : weights;
}

namespace {

/// The queries of one block.
struct Rows {
  Tensor of(const Tensor& x, int64_t width) const {
    return problem.queries_of(x, sequence, block(1), first, {count, width});
  }

  const Problem& problem;
  Sequence sequence;
  Value first;
  int64_t count;
};

Rows own_rows(const Problem& p, const Value& tile, int64_t count) {
  const auto [index, first] = p.locate(p.options.query_starts, block(2), tile, count);
  return {p, p.sequence(index), first, count};
}

/// For each row, its log-sum-exp in base 2, and the weighted mean of its weights' gradients. The
/// former is infinite where there is no row or it saw nothing, which makes all weights zero.
std::pair<Value, Value> row_statistics(const Backward& pass, const Rows& rows, const Tensor& out,
                                       const Tensor& lse) {
  const int64_t e = pass.p.value_size;
  const Value level = load(rows.of(lse.expand_dims(-1), 1), {.padding = -infinity});
  const Value terms = widen(load(rows.of(out, e))) * widen(load(rows.of(pass.grad, e)));
  return {where(level == -infinity, infinity, level * std::numbers::log2e),
          sum(terms, 1, keep_dims)};
}

Tensor own_sums(const Backward& pass) {
  return pass.sums.tile({pass.sum_lines(), 128}, {block(2), block(1), block(), 0});
}

void prepare(const Backward& pass, const Tensor& out, const Tensor& lse) {
  const Problem& p = pass.p;
  launch({.grid = {pass.tiles, p.q.dim(1), p.q.dim(0)}, .warps = 8}, [&] {
    const auto [level, mean] = row_statistics(pass, own_rows(p, block(), pass.rows), out, lse);
    const Tensor to = pass.statistics[block(2)][block(1)][block()].expand_dims(1);
    store(to.tile({pass.rows, 1}, {0, 0}), level);
    store(to.tile({pass.rows, 1}, {1, 0}), mean);
    if (pass.adds) store(own_sums(pass), 0);
  });
}

void convert_sums(const Backward& pass, const Tensor& dq) {
  const Problem& p = pass.p;
  launch({.grid = {pass.tiles, p.q.dim(1), p.q.dim(0)}, .warps = 8}, [&] {
    const Value lines = cast(load(own_sums(pass)) * p.options.scale, pass.type);
    store(own_rows(p, block(), pass.rows).of(dq, p.key_size), pass.from_lines(lines));
  });
}

void find_query_gradients(const Backward& pass, const Tensor& out, const Tensor& lse,
                          const Tensor& dq) {
  const Problem& p = pass.p;
  const int64_t size = std::max(p.key_size, p.value_size);
  const int64_t m = pass.warpgroups ? 128 : pass.keys;
  const int64_t n = pass.warpgroups ? (size <= 128 ? 64 : 32) : 16;
  const Grid grid{p.tile_count(p.q, m), p.q.dim(1), p.q.dim(0)};
  launch({.grid = grid, .warps = pass.warpgroups ? 8 : 4}, [&] {
    const Rows rows = own_rows(p, block_count() - 1 - block(), m);
    const Scoring scoring{p.options, rows.sequence, block(1)};
    const auto [level, mean] = row_statistics(pass, rows, out, lse);
    const Value q = load(rows.of(p.q, p.key_size)), grad = load(rows.of(pass.grad, p.value_size));
    const auto fetch = [&](const Tensor& x, int64_t width, const Value& j) {
      return load(p.keys_of(x, rows.sequence, p.key_head(block(1)), j * n, {n, width}));
    };
    Var sums = zeros({m, p.key_size}, f32);
    const auto [first, end] = scoring.key_tiles(rows.first, m, n);
    for (Value j : range(first, where(rows.first < rows.sequence.queries, end, first))) {
      const Value query = rows.first + iota({m, n}, 0), key = j * n + iota({m, n}, 1);
      const Value k = fetch(p.k, p.key_size, j), products = mma(q, transpose(k));
      const Value weights = pass.weights(scoring, products, query, key,
                                         scoring.misses_any(rows.first, m, j * n, n), level);
      const Value gains = pass.gains(scoring, products, query, key, weights);
      const Value slopes = mma(grad, transpose(fetch(p.v, p.value_size, j)));
      sums = mma(cast(gains * (slopes - mean), pass.type), k, sums);
    }
    store(rows.of(dq, p.key_size), cast(sums * p.options.scale, pass.type));
  });
}

using Optional = std::optional<Tensor>;

void library_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
                      bool causal, bool align_end, double scale, int64_t window, double softcap,
                      Optional alibi, Optional query_starts, Optional key_starts,
                      bool deterministic) {
  const AttentionOptions options{causal, align_end, scale, window,       {},
                                 {},     {},        {},    query_starts, key_starts};
  attention_backward(grad, q, k, v, out, lse, with_biases(options, q, softcap, alibi),
                     deterministic);
}

}  // namespace

void attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& out, const Tensor& lse, const AttentionOptions& options,
                        bool deterministic) {
  const Problem p(q, k, v, options);
  require(q.dtype() != e4m3, "there is no backward pass for fp8");
  require(grad.dtype() == q.dtype() && out.dtype() == q.dtype(), "grad and out must have q's type");
  Values shape = q.shape();
  shape.back() = v.dim(-1);
  require_shape(out, shape, "out must have the shape of attention's result");
  require_shape(grad, shape, "grad must have the shape of out");
  shape.pop_back();
  require(lse.dtype() == f32, "lse must be f32");
  require_shape(lse, shape, "lse must have one element for each row of out");
  const Tensor dq = output(q.shape(), q.dtype());
  const Tensor dk = output(k.shape(), q.dtype());
  const Tensor dv = output(v.shape(), q.dtype());
  p.declare_work(5, 2);
  const Backward pass(p, p.unpacked(grad), deterministic);
  prepare(pass, p.unpacked(out), p.unpacked(lse));
  find_key_gradients(pass, p.unpacked(dk), p.unpacked(dv));
  if (pass.adds) {
    convert_sums(pass, p.unpacked(dq));
  } else {
    find_query_gradients(pass, p.unpacked(out), p.unpacked(lse), p.unpacked(dq));
  }
}

void add_attention_backward_kernels(std::vector<Kernel>& library) {
  library.push_back(define("attention_backward", library_backward,
                           {"grad",
                            "q",
                            "k",
                            "v",
                            "out",
                            "lse",
                            {"causal", false},
                            {"align_end", false},
                            {"scale", 0.0},
                            {"window", 0},
                            {"softcap", 0.0},
                            "alibi",
                            "query_starts",
                            "key_starts",
                            {"deterministic", false}}));
}

}  // namespace kiln::kernels
