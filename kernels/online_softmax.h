#pragma once

#include <numbers>

#include "kiln/kiln.h"

namespace kiln::kernels::detail {

/// A softmax over rows that arrive tile by tile, in base 2. Weights are relative to `level`, which
/// follows a row's greatest logit loosely, so that what has been summed rarely needs rescaling.
struct OnlineSoftmax {
  static constexpr double lowest_level = -3e38, greatest_exponent = 8;

  /// With `parts` of 4, each lane of a tensor core's result keeps its own share of a row's sum.
  OnlineSoftmax(int64_t rows, int64_t parts, DType weights)
      : level(full({rows, 1}, lowest_level, f32)), sums(zeros({rows, parts}, f32)), type(weights) {}

  /// Starts new rows, whose first logit is `sink` if that is defined.
  void restart(const Value& sink) {
    level = broadcast_to(cast(sink.defined() ? maximum(sink, lowest_level) : lowest_level, f32),
                         level.shape());
    const Value first = sink.defined() ? exp2(sink - level, fast) / sums.shape()[1] : 0;
    sums = broadcast_to(cast(first, f32), sums.shape());
  }

  /// Moves to another level, and gives the factor for what has been summed so far.
  Value rise_to(const Value& higher) {
    const Value factor = exp2(level - higher, fast);
    level = higher;
    sums *= factor;
    return factor;
  }

  static Value add_rn(const Value& a, const Value& b) { return kiln::add(a, b, {}); }
  struct Step {
    Value weights, factor;
  };
  Step add(const Value& logits, double scale) {
    const Value top = max(logits, 1, {.keep_dims = true, .nan = Nan::skip}) * scale;
    // The weights of fp8 sit high in its short range.
    const Value factor =
        rise_to(where(top - level > greatest_exponent, type == e4m3 ? top - 6 : top, level));
    const Value x = logits * scale - level;
    const int64_t soft = tunable("poly", {0, 16, 32}), n = x.dim(1);
    const auto poly = [](const Value& y) {
      const Value c = maximum(y, -127.0, Nan::skip), t = add_rn(c, 12582912.0), f = c - add_rn(t, -12582912.0);
      const Value p = fma(fma(fma(f, 0.0555041, 0.2422), f, 0.69328), f, 1.0);
      return bitcast(bitcast(p, i32) + (bitcast(t, i32) << 23), f32);
    };
    const Value weights = soft == 0 ? exp2(x, fast) : concatenate({exp2(slice(x, 1, 0, n - soft), fast), poly(slice(x, 1, n - soft, soft))}, 1);
    const int64_t parts = sums.shape()[1];
    sums += parts == 1 ? sum(weights, 1, keep_dims)
                       : sum(reshape(weights, {logits.dim(0), -1, parts, 2}), {1, 3});
    return {weights, factor};
  }

  Value total() const { return sum(sums, 1, keep_dims); }
  Value log_sum_exp() const { return (level + log2(total(), fast)) * std::numbers::ln2; }
  /// What to multiply the weighted sum by. A row that saw nothing gives zeros.
  Value normaliser() const { return where(total() == 0, 0, divide(1, total(), fast)); }

  Var level, sums;
  DType type;
};

/// How wgmma holds a result of this shape.
inline ThreadValueLayout warpgroup_layout(const Shape& shape) {
  return TiledMma{"wgmma.m64n8k16.bf16"}.c(shape);
}

/// `sums * factor` for wgmma's result, at no cost in a warp whose factors are all 1.
inline Value rescaled(const Value& sums, const Value& factor) {
  if (tunable("lazy", {1, 0}) == 0) return sums * factor;
  const ThreadValueLayout layout = warpgroup_layout(sums.shape());
  const Values factors = fragment(broadcast_to(factor, sums.shape()), layout);
  const Values before = fragment(sums, layout);
  std::vector<Var> after(before.begin(), before.end());
  // A thread has two rows.
  for (auto _ : when(vote_any(factors.front() != 1 || factors.back() != 1)))
    for (size_t i = 0; i < after.size(); ++i) after[i] *= factors[i];
  return from_fragment(Values(after.begin(), after.end()), layout);
}

}  // namespace kiln::kernels::detail
