// Distances between two distributions, each of which is a row.

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using Labels = std::optional<Tensor>;

/// Sums `distance` over each row whose label is not `ignored`, and with `reduce` averages those.
auto divergence(const Tensor& first, const Tensor& second, const Labels& labels,
                const Value& ignored, bool reduce,
                const std::function<Value(const Value&, const Value&)>& distance) {
  require_float(first);
  require_float(second);
  require(first.rank() > 0, "a distribution needs an axis");
  require_shape(second, first.shape(), "the two distributions must have one shape");
  if (labels) {
    require(is_integer(labels->dtype()), "labels must hold integers");
    require_shape(*labels, first.select(-1, 0).shape(),
                  "labels must have one element for each row");
  }
  const auto function = [=](Value a, Value b, std::optional<Value> label) {
    const Value total = sum(distance(a, b));
    return label ? where(*label == ignored, 0, total) : total;
  };
  const RowMean mean{labels, [=](const Value& label, const Value&) { return label != ignored; }, 0};
  return row_map({first, second, per_row(labels)}, function,
                 {.mean = reduce ? std::optional(mean) : std::nullopt});
}

/// `weight * log_ratio`, where what has no weight counts for nothing, even if it is infinite.
Value weighed(const Value& weight, const Value& log_ratio) {
  return where(weight == 0, 0, weight * log_ratio);
}

auto kl_div(Tensor log_q, Tensor p, bool log_target, double eps, bool reduce) {
  const MathOptions math = math_for(log_q.dtype());
  return divergence(log_q, p, {}, 0, reduce, [=](const Value& x, const Value& y) {
    return log_target ? weighed(exp(y, math), y - x) : weighed(y, log(maximum(y, eps), math) - x);
  });
}

auto tvd(Tensor p, Tensor q, Labels labels, Scalar<i64> ignore_index, bool reduce) {
  return divergence(p, q, labels, ignore_index, reduce,
                    [](const Value& a, const Value& b) { return 0.5 * abs(a - b); });
}

/// beta KL(P, M) + (1 - beta) KL(Q, M), where M = beta P + (1 - beta) Q.
Value jensen_shannon(const Value& log_q, const Value& log_p, double beta, MathOptions math) {
  if (beta == 0) return weighed(exp(log_p, math), log_p - log_q);
  if (beta == 1) return weighed(exp(log_q, math), log_q - log_p);
  // Beside the greater of the two, M cannot underflow.
  const Value greater = stop_gradient(maximum(log_q, log_p));
  const Value x = log_q - greater, y = log_p - greater;
  const Value q = (1 - beta) * exp(x, math), p = beta * exp(y, math), log_m = log(p + q, math);
  return weighed(exp(greater, math), weighed(p, y - log_m) + weighed(q, x - log_m));
}

auto jsd(Tensor log_q, Tensor log_p, Labels labels, double beta, std::optional<double> temperature,
         Scalar<i64> ignore_index, bool reduce) {
  require(beta >= 0 && beta <= 1, "beta must be from 0 to 1");
  require(temperature.value_or(1) > 0, "the temperature must be positive");
  const MathOptions math = math_for(log_q.dtype());
  const auto normalized = [=](const Value& x) {
    if (!temperature) return x;
    const Value logits = *temperature == 1 ? x : x * (1 / *temperature);
    return logits - logsumexp(logits, math);
  };
  return divergence(log_q, log_p, labels, ignore_index, reduce,
                    [=](const Value& x, const Value& y) {
                      const Value student = normalized(x);
                      return jensen_shannon(student, normalized(y), beta, math);
                    });
}

}  // namespace

void add_divergence_kernels(std::vector<Kernel>& library) {
  const ParameterName ignore{"ignore_index", -100}, reduce{"reduce", true};
  add_pair(library, define_fused("kl_div", kl_div,
                                 {"log_q", "p", {"log_target", false}, {"eps", 1e-10}, reduce}));
  add_pair(library, define_fused("tvd", tvd, {"p", "q", "labels", ignore, reduce}, {"p", "q"}));
  add_pair(library,
           define_fused("jsd", jsd,
                        {"log_q", "log_p", "labels", {"beta", 0.5}, "temperature", ignore, reduce},
                        {"log_q", "log_p"}));
}

}  // namespace kiln::kernels
