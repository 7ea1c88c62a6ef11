// Chooses each token's experts from its logits, as Mixtral, Qwen and DeepSeek do.

#include <bit>

#include "dsl/launch_early.h"
#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

struct Router {
  Router(const Tensor& given, int chosen, bool by_sigmoid, bool normalizes, double factor)
      : logits(given), k(chosen), is_sigmoid(by_sigmoid), normalize(normalizes), scale(factor) {
    require_float(logits);
    require(logits.rank() == 2, "logits must be [tokens, experts]");
    experts = specialize(logits.dim(1));
    require(experts >= 1 && experts <= 1024, "there must be 1 to 1024 experts");
    require(k >= 1 && k <= std::min<int64_t>(experts, 32),
            "k must be from 1 to 32, and at most the number of experts");
    rows = std::clamp<int64_t>(std::bit_floor<uint64_t>(2048 / experts), 4, 32);
  }

  void run(const std::function<void()>& body) const {
    launch_early({.grid = cdiv(logits.dim(0), rows), .warps = 4}, body);
  }
  Tensor own(const Tensor& x, int64_t width) const { return x.tile({rows, width}, {block(), 0}); }

  Value scores(const Value& x) const {
    if (is_sigmoid) return sigmoid(x);
    const Value powers = exp(x - stop_gradient(max(x, 1, keep_dims)));
    return powers / sum(powers, 1, keep_dims);
  }

  /// Of scores that are 0 for the experts that were not chosen, or that leave those out.
  Value weights(const Value& kept) const {
    return (normalize ? kept / (sum(kept, 1, keep_dims) + 1e-20) : kept) * scale;
  }

  Tensor logits;
  int64_t k, experts = 0, rows = 0;
  bool is_sigmoid, normalize;
  double scale;
};

/// With minus infinity outside each token's best groups. A group counts by its best score, or with
/// `by_two`, by the sum of its best two.
Value in_best_groups(const Value& scores, int groups, int kept, bool by_two) {
  const Value grouped = reshape(scores, {scores.dim(0), groups, -1});
  const Value merit =
      by_two && grouped.dim(2) > 1 ? sum(top_k(grouped, 2).values, 2) : max(grouped, 2);
  const Value own = expand_dims(merit, 2), other = expand_dims(merit, 1);
  const Value is_ahead =
      other > own || (other == own && iota({1, 1, groups}, 2) < iota({1, groups, 1}, 1));
  return reshape(where(sum(is_ahead, 2, keep_dims) < kept, grouped, -infinity), scores.shape());
}

void route_experts(Tensor logits, int k, bool sigmoid, bool normalize, double scale,
                   std::optional<Tensor> bias, int groups, std::optional<int> top_groups) {
  const Router r(logits, k, sigmoid, normalize, scale);
  const int kept = top_groups.value_or(groups);
  require(groups >= 1 && groups <= 32 && r.experts % std::max(groups, 1) == 0,
          "groups must be from 1 to 32, and divide the experts");
  require(kept <= groups && kept * r.experts / groups >= k,
          "top_groups must be at most groups, and hold k experts");
  if (bias) require_shape(*bias, {r.experts}, "bias must have an element for each expert");
  const Tensor weights = output({logits.dim(0), k}, arithmetic_type(logits.dtype()));
  const Tensor experts = output(weights.shape(), i64);
  r.run([&] {
    const Value x = widen(load(r.own(logits, r.experts))), scores = r.scores(x);
    // Scores may round to one number where their logits differ.
    Value merit = bias ? scores + cast(load(bias->tile({r.experts}, {0})), scores.dtype()) : x;
    if (kept < groups) merit = in_best_groups(merit, groups, kept, bias.has_value());
    const Value chosen = top_k(merit, k).indices;
    store(r.own(experts, k), cast(chosen, i64));
    store(r.own(weights, k), r.weights(take_along_axis(scores, chosen, 1)));
  });
}

void route_experts_backward(Tensor grad, Tensor experts, Tensor logits, int k, bool sigmoid,
                            bool normalize, double scale) {
  const Router r(logits, k, sigmoid, normalize, scale);
  require_float(grad);
  require(is_integer(experts.dtype()), "out1 must be the experts that were chosen");
  for (const Tensor& x : {grad, experts})
    require_shape(x, {logits.dim(0), k}, "grad and out1 must be [tokens, k]");
  const Tensor gradient = output_gradient("logits", logits);
  if (!gradient.defined()) return;
  r.run([&] {
    const Value x = widen(load(r.own(logits, r.experts)));
    Value is_chosen = false, given = zeros_like(x);
    for (int i = 0; i < k; ++i) {
      const auto column = [&](const Tensor& of) {
        return load(of.tile({r.rows, 1}, {block(), i}));
      };
      const Value is_it = iota(x.shape(), 1) == cast(column(experts), i32);
      is_chosen = is_chosen || is_it, given = where(is_it, cast(column(grad), x.dtype()), given);
    }
    const auto weights = [&](const Values& v) {
      return Values{r.weights(where(is_chosen, r.scores(v[0]), 0))};
    };
    store(r.own(gradient, r.experts), cast(vjp(weights, {x}).pullback({given})[0], logits.dtype()));
  });
}

}  // namespace

void add_router_kernels(std::vector<Kernel>& library) {
  const ParameterName k{"k", 2}, sigmoid{"sigmoid", false}, normalize{"normalize", true},
      scale{"scale", 1.0};
  library.push_back(
      define("route_experts", route_experts,
             {"logits", k, sigmoid, normalize, scale, "bias", {"groups", 1}, "top_groups"}));
  library.push_back(define_backward(library.back(), route_experts_backward,
                                    {"grad", "out1", "logits", k, sigmoid, normalize, scale},
                                    {"logits"}));
}

}  // namespace kiln::kernels
