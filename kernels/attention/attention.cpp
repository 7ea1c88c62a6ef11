#include "kernels/attention/problem.h"
#include "kernels/families.h"

namespace kiln::kernels {

using namespace detail;

namespace {

using Optional = std::optional<Tensor>;

void library_attention(Tensor q, Tensor k, Tensor v, bool causal, bool align_end,
                       std::optional<double> scale, std::optional<int64_t> window,
                       std::optional<double> softcap, Optional alibi, Optional sinks,
                       Optional query_starts, Optional key_starts, bool lse,
                       std::optional<int64_t> reach_left, std::optional<int64_t> reach_right,
                       Optional blocks, Optional patterns) {
  const AttentionOptions options{causal, align_end,  scale,       window,       sinks,
                                 {},     {},         {},          query_starts, key_starts,
                                 {},     reach_left, reach_right, blocks,       patterns};
  attention(q, k, v, with_biases(options, q, softcap, alibi), lse);
}

void mla_prefill(Tensor q, Tensor q_rope, Tensor k, Tensor k_rope, Tensor v, bool causal,
                 std::optional<double> scale, Optional query_starts, Optional key_starts,
                 bool lse) {
  attention(q, k, v,
            {.causal = causal,
             .align_end = true,
             .scale = scale,
             .query_starts = query_starts,
             .key_starts = key_starts,
             .more_q = q_rope,
             .more_k = k_rope},
            lse);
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
  const int64_t groups = tuned_groups();
  const bool has_roles = std::max(p.key_size, p.value_size) <= 256 && !p.needs_tiles() &&
                         p.suits_warpgroups() &&
                         (groups == 0 ? !is_faster_by_tiles(p) : groups > 1);
  has_roles ? attend_by_warpgroups(p, ours) : attend_by_tiles(p, ours);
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
                            {"lse", false},
                            "reach_left",
                            "reach_right",
                            "blocks",
                            "patterns"}));
  library.push_back(define("mla_prefill", mla_prefill,
                           {"q",
                            "q_rope",
                            "k",
                            "k_rope",
                            "v",
                            {"causal", true},
                            "scale",
                            "query_starts",
                            "key_starts",
                            {"lse", false}}));
}

}  // namespace kiln::kernels
