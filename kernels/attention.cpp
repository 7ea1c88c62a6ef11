#include "kiln/kernels/attention_problem.h"
#include "kiln/kernels/families.h"
#include "kiln/kernels/online_softmax.h"

namespace kiln::kernels {

using namespace detail;

namespace {

Tensor attention_plain(Tensor q, Tensor k, Tensor v, bool causal) {
  const Problem call(q, k, v, {.causal = causal});
  const int64_t d = call.key_size, e = call.value_size;
  const bool narrow = std::max(d, e) * size_of(q.dtype()) <= 256, roomy = narrow && target().wgmma;
  const bool tall = roomy && e <= 128 && !choose(q.dim(2) <= (causal ? 2048 : 128));
  const int m = tall ? 192 : 64, n = tall ? 128 : narrow ? 64 : 32;
  const double scale = log2_scale(call.options);
  Tensor out = output({q.dim(0), q.dim(1), q.dim(2), v.dim(3)}, q.dtype());
  call.declare_work(2, 1);
  const Grid grid{cdiv(q.dim(2), m), q.dim(1), q.dim(0)};
  launch({.grid = grid, .warps = m / 16, .occupancy = roomy && !tall ? 2 : 1}, [&] {
    const Value i = block_count() - 1 - block(), h = block(1), b = block(2);
    const Tensor keys = k[b][call.key_head(h)], values = v[b][call.key_head(h)];
    const Value queries = load(q.tile({m, d}, {b, h, i, 0})), row = i * m + iota({m, n}, 0);
    const Value end = causal ? minimum(k.dim(2), (i + 1) * m) : k.dim(2);
    Var top = full({m, 1}, -infinity, f32), total = zeros({m, 1}, f32), acc = zeros({m, e}, f32);
    for (Value j : range(cdiv(end, n))) {
      Var s = mma(queries, transpose(load(keys.tile({n, d}, {j, 0}))));
      for (auto _ : when((j + 1) * n > (causal ? minimum(end, i * m) : end)))
        s = where(j * n + iota({m, n}, 1) < (causal ? minimum(end, row + 1) : end), s, -infinity);
      const Value higher = maximum(top, max(s, 1, keep_dims) * scale);
      const Value p = exp2(s * scale - higher, fast), factor = exp2(top - higher, fast);
      top = higher;
      total = total * factor + sum(p, 1, keep_dims);
      acc = mma(cast(p, v.dtype()), load(values.tile({n, e}, {j, 0})), acc * factor);
    }
    const Value result = acc * where(end > 0, divide(1, total, fast), 0);
    store(out.tile({m, e}, {b, h, i, 0}), cast(result, q.dtype()));
  });
  return out;
}

/// For every target, type and stride. The compiler makes the schedule.
void attend_by_tiles(const Problem& p, const Attended& result) {
  const DType type = p.q.dtype();
  const int64_t size = std::max(p.key_size, p.value_size);
  const int64_t m = type == f32 ? 32 : size <= 128 ? 128 : 64;
  const int64_t n = type == f32 ? (size <= 128 ? 32 : 16) : size <= 128 ? 64 : 32;
  const int warps = m == 128 ? 8 : 4;
  launch({.grid = {p.tile_count(p.q, m), p.q.dim(1), p.q.dim(0)}, .warps = warps}, [&] {
    const auto [index, query] =
        p.locate(p.options.query_starts, block(2), block_count() - 1 - block(), m);
    const Scoring scoring{p.options, p.sequence(index), block(1)};
    const auto own = [&](const Tensor& x, int64_t width) {
      return p.queries_of(x, scoring.sequence, block(1)).window({m, width}, {query, 0});
    };
    const auto fetch = [&](const Tensor& x, int64_t width, const Value& j) {
      return load(p.keys_of(x, scoring.sequence, p.key_head(block(1))).tile({n, width}, {j, 0}));
    };
    const Value queries = load(own(p.q, p.key_size)), row = query + iota({m, n}, 0);
    OnlineSoftmax softmax(m, 1, type, log2_scale(p.options));
    softmax.restart(scoring.sink());
    Var out = zeros({m, p.value_size}, f32);
    const auto [first, end] = scoring.key_tiles(query, m, n);
    for (Value j : range(first, where(query < scoring.sequence.queries, end, first))) {
      const Value key = j * n + iota({m, n}, 1);
      const Value logits =
          scoring.logits(mma(queries, transpose(fetch(p.k, p.key_size, j))), row, key);
      const Value seen = scoring.masked(logits, row, key, scoring.misses_any(query, m, j * n, n));
      out *= softmax.make_room_for(seen);
      out = mma(cast(softmax.weigh(seen), type), fetch(p.v, p.value_size, j), out);
    }
    store(own(result.out, p.value_size), cast(out * softmax.normaliser(), result.out.dtype()));
    if (result.lse) store(own(result.lse->expand_dims(-1), 1), softmax.log_sum_exp());
  });
}

using Optional = std::optional<Tensor>;

void library_attention(Tensor q, Tensor k, Tensor v, bool causal, bool align_end, double scale,
                       int64_t window, double softcap, Optional alibi, Optional sinks,
                       Optional query_starts, Optional key_starts, bool lse) {
  const AttentionOptions options{causal, align_end, scale, window,       sinks,
                                 {},     {},        {},    query_starts, key_starts};
  attention(q, k, v, with_biases(options, q, softcap, alibi), lse);
}

}  // namespace

Attended attention(const Tensor& q, const Tensor& k, const Tensor& v,
                   const AttentionOptions& options, bool lse) {
  const Problem p(q, k, v, options);
  Values shape = q.shape();
  shape.back() = v.dim(-1);
  Attended result{output(shape, q.dtype() == e4m3 ? bf16 : q.dtype())};
  shape.pop_back();
  if (lse) result.lse = output(shape, f32);
  p.declare_work(2, 1);
  const Attended ours{p.unpacked(result.out),
                      lse ? Optional(p.unpacked(*result.lse)) : std::nullopt};
  if (p.suits_warpgroups()) {
    attend_by_warpgroups(p, ours);
  } else if (p.suits_tensor_memory()) {
    attend_in_tensor_memory(p, ours);
  } else {
    attend_by_tiles(p, ours);
  }
  return result;
}

void add_attention_kernels(std::vector<Kernel>& library) {
  library.push_back(define("attention", library_attention,
                           {"q",
                            "k",
                            "v",
                            {"causal", false},
                            {"align_end", false},
                            {"scale", 0.0},
                            {"window", 0},
                            {"softcap", 0.0},
                            "alibi",
                            "sinks",
                            "query_starts",
                            "key_starts",
                            {"lse", false}}));
  library.push_back(define("attention_plain", attention_plain, {"q", "k", "v", {"causal", false}}));
}

}  // namespace kiln::kernels
