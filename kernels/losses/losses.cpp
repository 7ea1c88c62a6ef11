// Losses of logits, given the right class of each row.

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using Optional = std::optional<Tensor>;

/// Stops at a label that names no class, unless it is `excused`.
void check_label(const Value& label, const Value& classes, const Value& excused) {
  check((label >= 0 && label < classes) || excused,
        "target {} is out of range: logits has {} classes", {label, classes});
}

/// The checked arguments of a cross entropy.
struct CrossEntropy {
  CrossEntropy(const Tensor& logits, const Tensor& target, const Value& ignore_index,
               double label_smoothing, std::optional<double> cap, double z_weight)
      : ignored(ignore_index),
        smoothing(label_smoothing),
        softcap(cap),
        z_loss(z_weight),
        math(math_for(logits.dtype())),
        axis(logits.rank() > 1 ? 1 : 0) {
    require_float(logits);
    require(logits.rank() > 0, "logits needs an axis of classes");
    require(is_integer(target.dtype()), "target must hold integers");
    require(smoothing >= 0 && smoothing <= 1, "label_smoothing must be from 0 to 1");
    require(softcap.value_or(1) > 0, "softcap must be positive; for none, leave it out");
    require_shape(target, logits.select(axis, 0).shape(),
                  "target must have the shape of logits without its axis of classes");
  }

  Value capped(const Value& x) const {
    return softcap ? *softcap * tanh(x * (1 / *softcap), math) : x;
  }

  /// The row's log-sum-exp is `top + rest`. Adding `rest` last keeps it exact beside huge logits.
  Value loss(const Value& x, const Value& label, const Value& top, const Value& rest) const {
    const Value lse = top + rest;
    Value loss = top - pick(x, label);
    if (smoothing > 0) loss = (1 - smoothing) * loss + smoothing * (top - mean(x));
    loss = loss + rest;
    if (z_loss != 0) loss = loss + z_loss * lse * lse;
    return where(label == ignored, 0, loss);
  }

  Value ignored;
  double smoothing;
  std::optional<double> softcap;
  double z_loss;
  MathOptions math;
  int axis;  ///< Of the classes, as in PyTorch.
};

auto cross_entropy(Tensor logits, Tensor target, Scalar<i64> ignore_index, bool reduce, bool upcast,
                   double smoothing, std::optional<double> softcap, double z_loss) {
  const CrossEntropy problem(logits, target, ignore_index, smoothing, softcap, z_loss);
  const Value classes = logits.dim(problem.axis);
  const auto function = [=](Value logit, Value label) {
    if (!reduce) check_label(label, classes, label == ignore_index);
    const Value x = problem.capped(logit);
    const Normalizer row = normalizer(x, problem.math);
    return problem.loss(x, label, row.top, log(row.total));
  };
  // Counting checks the labels too, which in the launch over rows would take registers.
  const RowMean mean{target, [=](const Value& label, const Value& exists) {
                       check_label(label, classes, label == ignore_index || !exists);
                       return label != ignore_index;
                     }};
  return row_map({logits, per_row(target)}, function,
                 {.axis = problem.axis,
                  .types = {upcast ? arithmetic_type(logits.dtype()) : logits.dtype()},
                  .mean = reduce ? std::optional(mean) : std::nullopt});
}

/// Each row's loss and log-sum-exp. Given the second, the backward kernel has no reduction.
auto cross_entropy_lse(Tensor logits, Tensor target, Scalar<i64> ignore_index, double smoothing,
                       std::optional<double> softcap, double z_loss) {
  const CrossEntropy problem(logits, target, ignore_index, smoothing, softcap, z_loss);
  const auto function = [=](Value logit, Value label) {
    check_label(label, row_length(logit), label == ignore_index);
    const Value x = problem.capped(logit), lse = logsumexp(x, problem.math);
    return std::array{problem.loss(x, label, lse, 0), lse};
  };
  return row_map({logits, per_row(target)}, function, {.axis = problem.axis});
}

/// Each token's loss in group relative policy optimisation: PPO's clipped objective, plus `beta`
/// times an estimate of the KL divergence from a reference policy. With the two other outputs, its
/// log-probability and its row's log-sum-exp, the backward kernel has no reduction.
/// `cap` chooses CISPO's objective, and the two `tau`s SAPO's.
auto grpo_loss(Tensor logits, Tensor tokens, Tensor advantages, Optional old_logp,
               Optional ref_logp, Optional mask, double temperature, double beta, double eps_low,
               double eps_high, std::optional<double> cap, std::optional<double> tau_positive,
               std::optional<double> tau_negative) {
  require_float(logits);
  require(logits.rank() == 3, "logits must be [sequences, tokens, vocabulary]");
  require(is_integer(tokens.dtype()), "tokens must hold integers");
  require(temperature > 0, "the temperature must be positive");
  require(beta == 0 || ref_logp.has_value(), "ref_logp is needed unless beta is 0");
  require((!tau_positive && !tau_negative) || (!cap && tau_positive > 0 && tau_negative > 0),
          "tau_positive and tau_negative must both be positive, and exclude cap");
  require_shape(advantages, {logits.dim(0)}, "advantages must have one element for each sequence");
  for (const Optional& each : {Optional(tokens), old_logp, ref_logp, mask})
    if (each)
      require_shape(*each, {logits.dim(0), logits.dim(1)},
                    "tokens, old_logp, ref_logp and mask must be [sequences, tokens]");
  const MathOptions math = math_for(logits.dtype());

  const auto objective = [=](Value logp, Value ratio, Value advantage) {
    if (cap) return stop_gradient(minimum(ratio, *cap)) * advantage * logp;
    if (!tau_positive)
      return minimum(ratio * advantage, clamp(ratio, 1 - eps_low, 1 + eps_high) * advantage);
    const auto gate = [&](double tau) { return sigmoid((ratio - 1) * tau) * (4 / tau); };
    return where(advantage > 0, gate(*tau_positive), gate(*tau_negative)) * advantage;
  };
  const auto function = [=](Value x, Value token, Value advantage, std::optional<Value> old,
                            std::optional<Value> reference, std::optional<Value> given) {
    const Value counts = given ? cast(*given, boolean) : Value(true);
    check_label(token, row_length(x), !counts);
    if (temperature != 1) x = x * (1 / temperature);
    const Value lse = logsumexp(x, math), logp = pick(x, token) - lse;
    const Value ratio = exp(logp - old.value_or(stop_gradient(logp)));
    Value loss = -objective(logp, ratio, advantage);
    if (beta != 0) loss = loss + beta * (expm1(*reference - logp) - (*reference - logp));
    return std::array{given ? where(counts, loss, 0) : loss, logp, lse};
  };
  return row_map({logits, per_row(tokens), per_row(advantages.expand_dims(1)), per_row(old_logp),
                  per_row(ref_logp), per_row(mask)},
                 function);
}

}  // namespace

void add_loss_kernels(std::vector<Kernel>& library) {
  add_pair(library, define_fused("cross_entropy", cross_entropy,
                                 {"logits",
                                  "target",
                                  {"ignore_index", -100},
                                  {"reduce", true},
                                  {"upcast", false},
                                  {"label_smoothing", 0.0},
                                  "softcap",
                                  {"z_loss", 0.0}},
                                 {"logits"}));
  add_pair(library, define_fused("cross_entropy_lse", cross_entropy_lse,
                                 {"logits",
                                  "target",
                                  {"ignore_index", -100},
                                  {"label_smoothing", 0.0},
                                  "softcap",
                                  {"z_loss", 0.0}},
                                 {"logits"}));
  add_pair(library, define_fused("grpo_loss", grpo_loss,
                                 {"logits",
                                  "tokens",
                                  "advantages",
                                  "old_logp",
                                  "ref_logp",
                                  "mask",
                                  {"temperature", 0.9},
                                  {"beta", 0.04},
                                  {"eps_low", 0.2},
                                  {"eps_high", 0.4},
                                  "cap",
                                  "tau_positive",
                                  "tau_negative"},
                                 {"logits"}));
}

}  // namespace kiln::kernels
