#include "dsl/online_softmax.h"
#include "kernels/attention/fp8.h"
#include "kernels/attention/problem.h"
#include "kernels/families.h"

namespace kiln::kernels {

using namespace detail;

namespace {

/// For every target, type and stride. The compiler makes the schedule.
void attend_by_tiles(const Problem& p, const Attended& result) {
  const DType type = p.q.dtype();
  const int64_t size = std::max(p.key_size, p.value_size);
  // Other rows pass through registers, which fewer warps leave more of.
  const bool aligned = has_aligned_rows(p.q) && has_aligned_rows(p.k) && has_aligned_rows(p.v);
  const bool is_heavy = type == f32 || (size_of(type) == 1 && size > 128);
  const int64_t m = is_heavy ? 32 : size <= 128 && aligned ? 128 : 64;
  const int64_t n = type == f32 ? (size <= 128 ? 32 : 16) : m == 128 ? 64 : 32;
  const int warps = m == 128 ? 8 : 4;
  // fp8 weights and values are reordered through shared memory, which small cards are short of.
  const int stages = size_of(type) == 1 && target().shared_bytes < 128 * 1024 ? 2 : 0;
  const Grid grid{p.tile_count(p.q, m), p.q.dim(1), p.q.dim(0)};
  launch({.grid = grid, .warps = warps, .stages = stages}, [&] {
    const auto [index, query] =
        p.locate(p.options.query_starts, block(2), block_count() - 1 - block(), m);
    const Scoring scoring{p.options, p.sequence(index), block(1)};
    const auto own = [&](const Tensor& x, int64_t width) {
      return p.queries_of(x, scoring.sequence, block(1), query, {m, width});
    };
    const auto fetch = [&](const Tensor& x, int64_t width, const Value& j) {
      return load(p.keys_of(x, scoring.sequence, p.key_head(block(1)), j * n, {n, width}));
    };
    const Value queries = load(own(p.q, p.key_size)), row = query + iota({m, n}, 0);
    OnlineSoftmax softmax(m, {log2_scale(p.options), type});
    softmax.restart(scoring.sink());
    Var out = zeros({m, p.value_size}, f32);
    const auto [first, end] = scoring.key_tiles(query, m, n);
    for (Value j : range(first, where(query < scoring.sequence.queries, end, first))) {
      const Value key = j * n + iota({m, n}, 1);
      const Value logits =
          scoring.logits(mma(queries, transpose(fetch(p.k, p.key_size, j))), row, key);
      const Value seen = scoring.masked(logits, row, key, scoring.misses_any(query, m, j * n, n));
      out *= softmax.make_room_for(seen);
      out = add_product(cast(softmax.weigh(seen), type), fetch(p.v, p.value_size, j), out);
    }
    store(own(result.out, p.value_size), cast(out * softmax.normaliser(), result.out.dtype()));
    if (result.lse) store(own(result.lse->expand_dims(-1), 1), softmax.log_sum_exp());
  });
}

using Optional = std::optional<Tensor>;

void library_attention(Tensor q, Tensor k, Tensor v, bool causal, bool align_end,
                       std::optional<double> scale, std::optional<int64_t> window,
                       std::optional<double> softcap, Optional alibi, Optional sinks,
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
  std::vector<Filling> outputs{{ours.out}};
  if (lse) outputs.push_back({ours.lse->expand_dims(-1), -infinity});
  p.check_starts_and_fill(outputs, {});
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
                            "scale",
                            "window",
                            "softcap",
                            "alibi",
                            "sinks",
                            "query_starts",
                            "key_starts",
                            {"lse", false}}));
}

}  // namespace kiln::kernels
