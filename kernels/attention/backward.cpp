#include "dsl/launch_early.h"
#include "kernels/attention/gradients.h"
#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/map.h"

namespace kiln::kernels {

using namespace detail;

namespace {

/// Whether the derivative of `score` differs from score to score.
bool has_varying_slope(const AttentionOptions& options) {
  if (options.score_slope || !options.score) return static_cast<bool>(options.score_slope);
  const Shape shape{8, 8};
  const auto score = [&](const Value& scores) {
    return options.score(scores,
                         {block(), block(), block() + iota(shape, 0), block() + iota(shape, 1)});
  };
  return is_nonlinear(score, shape);
}

/// How many blocks should share each of `blocks` tiles of keys, which take up to `steps` steps.
Value count_parts(const Value& blocks, const Value& steps, bool is_even) {
  // In steps: a block's start and end take as long as 4, and adding the parts as 2 for each wave.
  const auto duration = [&](const Value& parts) {
    const Value longest = cdiv(steps, parts), count = cast(blocks, i64) * parts;
    const Value own = is_even ? cdiv(count, target().sms) * (longest + 4)
                              : maximum(longest + 4, count * (longest / 2 + 4) / target().sms);
    return own + where(parts > 1, 1 + 2 * count / target().sms, 0);
  };
  Value best = 1;
  for (int waves = 1; waves <= 4; ++waves) {
    const Value other = clamp(waves * target().sms / maximum(blocks, 1), 1, maximum(steps / 4, 1));
    best = where(duration(other) < duration(best), other, best);
  }
  return cast(best, index_type());
}

}  // namespace

Backward::Backward(const Problem& problem, const Tensor& given, bool deterministic)
    : p(problem), by_queries(p, false), by_keys(p, true), grad(given), type(given.dtype()) {
  const int64_t size = std::max(p.key_size, p.value_size), bytes = size * size_of(type);
  const bool aligned = has_aligned_rows({grad});
  warpgroups = p.suits_warpgroups() && size <= 256 && aligned;
  // Up to this size, tensor memory holds both gradients of 128 keys beside the scores.
  has_large_tiles = warpgroups || (p.suits_tensor_memory() && size <= 128 && aligned);
  if (has_large_tiles) {
    // A slope takes as many registers as the weights.
    keys = size <= (has_varying_slope(p.options) ? 64 : 128) ? 128 : 64;
    // With fewer keys in a block, adding would swamp L2.
    adds = warpgroups && keys == 128 && !deterministic && p.key_size >= 64;
    rows = warpgroups && size <= 64 && !p.options.score ? 128 : 64;
  } else {
    keys = bytes <= 256 ? 64 : bytes <= 512 ? 32 : 16;
    // The larger tile would spill with a block's mask, and on small cards, whose tensor cores are
    // too slow to need it.
    const int64_t most = target().shared_bytes < 128 * 1024 ? 192 : 256;
    rows = bytes <= most && !p.options.blocks ? 32 : 16;
  }
  dq_size = adds ? cdiv(p.key_size, 64) * 64 : p.key_size;
  tiles = p.tile_count(p.q, rows);
  const Value blocks = p.k.dim(0) * p.k.dim(1) * p.tile_count(p.k, keys);
  has_few_blocks = choose(blocks < 6 * target().sms);
  const Value group = p.q.dim(1) / maximum(p.k.dim(1), 1);
  const Value steps = group * (p.is_packed() ? tiles / maximum(p.sequence_count(), 1) : tiles);
  const Value best = count_parts(blocks, steps, !p.hides_keys());
  // Under a mask, blocks that go through several heads fall out of step, and share nothing in L2
  // once the queries and their gradients are a few times its size. Narrow heads have time for that.
  by_heads = has_few_blocks && adds && size > 64 && p.hides_keys() &&
             tunable("by_heads", {0, 1},
                     choose(group > 1 && cast(p.q.numel(), i64) * 8 > int64_t{150} << 20)) == 1;
  if (by_heads) {
    parts = group;
  } else if (has_few_blocks && choose(best > 1)) {
    parts = best;
  }
  statistics = workspace({p.q.dim(0), p.q.dim(1), tiles, 3, rows}, f32);
  refined = workspace({}, i32, {.zeroed = true});
  if (adds) dq_acc = workspace({p.q.dim(0), p.q.dim(1), tiles * dq_lines(), 128}, f32);
}

Value Backward::as_lines(const Value& acc) {
  return reshape(permute(reshape(acc, {4, 2, 8, -1, 4, 2}), {3, 0, 2, 4, 1, 5}), {-1, 128});
}

Value Backward::from_lines(const Value& lines) const {
  const Value digits = reshape(lines, {rows / 64, -1, 4, 8, 4, 2, 2});
  return reshape(permute(digits, {0, 2, 5, 3, 1, 4, 6}), {rows, -1});
}

Value Backward::first_tile(const Sequence& sequence) const {
  return p.is_packed() ? sequence.first_query / rows + sequence.index : 0;
}

Tensor Backward::own_dq() const {
  return dq_acc.tile({dq_lines(), 128}, {block(2), block(1), block(), 0});
}

Value Backward::below_tops(const Value& logits, const Value& is_refined,
                           const std::function<Value()>& tops) {
  Var result = logits;
  for (auto _ : when(is_refined)) result = minimum(subtract(logits, tops(), {}), 0);
  return result;
}

Value Backward::weights(const Value& logits, const Value& level) const {
  return exp2(logits * log2_scale(p.options) - level, math_for(type));
}

Value Backward::derivatives(const Scoring& scoring, const Value& products, const Value& query,
                            const Value& key, const Value& weights) const {
  if (!p.options.score) return weights;
  const Value scores = multiply(products, *p.options.scale, {});
  const ScorePlace place = scoring.place(query, key);
  if (p.options.score_slope) return weights * p.options.score_slope(scores, place);
  const auto score = [&](const Values& s) { return Values{p.options.score(s[0], place)}; };
  return vjp(score, {scores}).pullback({weights})[0];
}

QueryTile::QueryTile(const Problem& p, const Value& batch, const Value& head, const Value& tile,
                     int64_t rows)
    : problem(p), scoring{p.options, {}, head}, count(rows) {
  const auto [index, row] = p.locate(p.options.query_starts, batch, tile, count);
  scoring.sequence = p.sequence(index);
  first = row;
}

Tensor QueryTile::of(const Tensor& x, int64_t width) const {
  return problem.queries_of(x, scoring.sequence, scoring.head, first, {count, width});
}

Value QueryTile::fetch(const Tensor& x, const Value& j, const Shape& shape) const {
  return load(
      problem.keys_of(x, scoring.sequence, problem.key_head(scoring.head), j * shape[0], shape));
}

Walk QueryTile::walk(const BlockLists& lists, int64_t width) const {
  const auto [begin, end] = scoring.key_tiles(first, count, width);
  return lists.walk(scoring, first, width,
                    {begin, where(first < scoring.sequence.queries, end, begin)});
}

namespace {

void convert_dq(const Backward& pass, const Tensor& dq) {
  const Problem& p = pass.p;
  // Left to itself, the assembler spills a little here, and all launches would be compiled again.
  launch_early({.grid = {pass.tiles, p.q.dim(1), p.q.dim(0)}, .warps = 8, .occupancy = 4}, [&] {
    const Value lines = cast(load(pass.own_dq()) * *p.options.scale, pass.type);
    store(QueryTile(p, block(2), block(1), block(), pass.rows).of(dq, pass.dq_size),
          pass.from_lines(lines));
  });
}

/// A workspace for the parts of `gradient`, as `find_key_gradients` wants it.
Tensor parts_of(const Backward& pass, const Tensor& gradient) {
  Values shape = gradient.shape();
  shape[1] = shape[1] * *pass.parts;
  return aligned_workspace(shape, pass.type);
}

void add_parts(const Backward& pass, const std::array<Tensor, 2>& parts,
               const std::array<Tensor, 2>& gradients) {
  const Problem& p = pass.p;
  constexpr int64_t rows = 16, together = 4;
  const Grid grid{p.tile_count(p.k, rows), p.k.dim(1), p.k.dim(0)};
  launch_early({.grid = grid, .warps = 8, .occupancy = 4, .stages = 1}, [&] {
    const auto [index, key] = p.locate(p.options.key_starts, block(2), block(), rows);
    const Sequence at = p.sequence(index);
    for (const int which : {0, 1}) {
      const Shape tile{rows, which == 0 ? p.key_size : p.value_size};
      const Value end = (block(1) + 1) * *pass.parts;
      Var total = zeros(tile, f32);
      for (Value first : range(block(1) * *pass.parts, end, together))
        for (int i = 0; i < together; ++i)
          total += widen(
              load(p.keys_of(parts[which], at, first + i, key, tile), {.mask = first + i < end}));
      store(p.keys_of(gradients[which], at, block(1), key, tile), cast(total, pass.type));
    }
  });
}

/// It sees each score once, so it also adds to the gradients of what `score` loads.
void find_query_gradients(const Backward& pass, const Tensor& dq,
                          const std::vector<LoadedGradient>& learned) {
  const Problem& p = pass.p;
  const int64_t size = std::max(p.key_size, p.value_size);
  // Each atomic has an address in registers.
  const int64_t m = pass.has_large_tiles ? 128 : learned.empty() ? pass.keys : 16;
  const int64_t n = pass.has_large_tiles ? (size <= 128 && learned.empty() ? 64 : 32) : 16;
  const Grid grid{p.tile_count(p.q, m), p.q.dim(1), p.q.dim(0)};
  launch_early({.grid = grid, .warps = pass.has_large_tiles ? 8 : 4}, [&] {
    const QueryTile rows(p, block(2), block(1), block_count() - 1 - block(), m);
    const Scoring& scoring = rows.scoring;
    const Value is_refined = pass.is_refined();
    const Value row = rows.first + iota({m, 1}, 0);
    const auto statistic = [&](int which) {
      const Value tile = pass.first_tile(scoring.sequence) + row / pass.rows;
      return gather(pass.statistics, {block(2), block(1), tile, which, row % pass.rows});
    };
    const Value level = statistic(0), mean = statistic(1), top = statistic(2);
    const Value q = load(rows.of(p.q, p.key_size)), grad = load(rows.of(pass.grad, p.value_size));
    Var acc = zeros({m, p.key_size}, f32);
    const Walk walk = rows.walk(pass.by_queries, n);
    for (Value step : range(walk.steps.begin, walk.steps.end)) {
      const Value j = walk.tile(step);
      const Value query = rows.first + iota({m, n}, 0), key = j * n + iota({m, n}, 1);
      const Value k = rows.fetch(p.k, j, {n, p.key_size}), products = mma(q, transpose(k));
      const Value logits = Backward::below_tops(scoring.logits(products, query, key), is_refined,
                                                [&] { return top; });
      const Value weights =
          pass.weights(scoring.masked(walk.masked(logits, step, query), query, key,
                                      scoring.misses_any(rows.first, m, j * n, n)),
                       level);
      const Value derivatives = pass.derivatives(scoring, products, query, key, weights);
      const Value weight_grads = mma(grad, transpose(rows.fetch(p.v, j, {n, p.value_size})));
      acc = mma(cast(derivatives * (weight_grads - mean), pass.type), k, acc);
      if (learned.empty()) continue;
      const auto score = [&](const Values&) {
        return Values{scoring.logits(products, query, key)};
      };
      const Value counts = weights != 0 && query < scoring.sequence.queries;
      vjp(score, {}, learned).pullback({where(counts, weights * (weight_grads - mean), 0)});
    }
    store(rows.of(dq, p.key_size), cast(acc * *p.options.scale, pass.type));
  });
}

using Optional = std::optional<Tensor>;

void library_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
                      bool causal, bool align_end, std::optional<double> scale,
                      std::optional<int64_t> window, std::optional<double> softcap, Optional alibi,
                      Optional query_starts, Optional key_starts, bool deterministic,
                      std::optional<int64_t> reach_left, std::optional<int64_t> reach_right,
                      Optional blocks, Optional patterns) {
  const AttentionOptions options{causal, align_end,  scale,       window,       {},
                                 {},     {},         {},          query_starts, key_starts,
                                 {},     reach_left, reach_right, blocks,       patterns};
  attention_backward(grad, q, k, v, out, lse, with_biases(options, q, softcap, alibi),
                     deterministic);
}

}  // namespace

void attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& out, const Tensor& lse, const AttentionOptions& options,
                        bool deterministic) {
  const Problem p(q, k, v, options);
  require(q.dtype() != e4m3, "there is no backward pass for fp8");
  require(!options.more_q, "the backward pass needs q and k whole; join their parts");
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
  std::vector<LoadedGradient> learned;
  for (const Tensor& input : options.learned) {
    require(!deterministic, "the gradients of learned tensors are added in no fixed order");
    learned.push_back({input, output(input.shape(), f32)});
    map_elements({}, {learned.back().gradient}, [](const Values&) { return Values{0}; });
  }
  const Backward pass(p, p.unpacked(grad), deterministic || !learned.empty());
  p.check_starts_and_fill({{p.unpacked(dq)}}, {{p.unpacked(dk)}, {p.unpacked(dv)}});
  prepare_statistics(pass, p.unpacked(out), p.unpacked(lse));
  if (pass.parts) {
    const std::array parts{parts_of(pass, p.unpacked(dk)), parts_of(pass, p.unpacked(dv))};
    find_key_gradients(pass, parts[0], parts[1]);
    add_parts(pass, parts, {p.unpacked(dk), p.unpacked(dv)});
  } else {
    find_key_gradients(pass, p.unpacked(dk), p.unpacked(dv));
  }
  if (pass.adds) {
    convert_dq(pass, p.unpacked(dq));
  } else {
    find_query_gradients(pass, p.unpacked(dq), learned);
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
                            "scale",
                            "window",
                            "softcap",
                            "alibi",
                            "query_starts",
                            "key_starts",
                            {"deterministic", false},
                            "reach_left",
                            "reach_right",
                            "blocks",
                            "patterns"}));
}

}  // namespace kiln::kernels
