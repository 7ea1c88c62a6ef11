#pragma once

#include <numbers>

#include "kiln/kiln.h"

namespace kiln::kernels::detail {

/// How wgmma holds a result of this shape.
inline ThreadValueLayout warpgroup_layout(const Shape& shape) {
  return TiledMma{"wgmma.m64n8k16.bf16"}.c(shape);
}

/// A softmax over rows that arrive tile by tile, in base 2. Weights are relative to `level`, which
/// follows a row's greatest logit loosely, so that what has been summed rarely needs rescaling.
struct OnlineSoftmax {
  static constexpr double lowest_level = -3e38, greatest_exponent = 8;

  /// Logits are multiplied by `log2_scale`. With `parts` of 4, each lane of a tensor core's result
  /// keeps its own share of a row's sum.
  OnlineSoftmax(int64_t rows, int64_t parts, DType weights, double log2_scale)
      : level(full({rows, 1}, lowest_level, f32)),
        sums(zeros({rows, parts}, f32)),
        type(weights),
        scale(log2_scale) {}

  /// Starts new rows, whose first logit is `sink` if that is defined.
  void restart(const Value& sink) {
    const Value first = cast(sink.defined() ? sink : -infinity, f32);
    level = broadcast_to(maximum(first, lowest_level), level.shape());
    sums =
        broadcast_to(where(first > -infinity, 1.0 / sums.shape()[1], cast(0, f32)), sums.shape());
  }

  /// Moves to another level, and gives the factor for what has been summed so far.
  Value rise_to(const Value& higher) {
    const Value factor = exp2(level - higher, fast);
    level = higher;
    sums *= factor;
    return factor;
  }

  /// Rises as far as these logits need. The weights of fp8 sit high in its short range.
  Value make_room_for(const Value& logits) {
    return make_room_under(max(logits, 1, {.keep_dims = true, .nan = Nan::skip}) * scale);
  }

  /// The same for wgmma's result, in half the instructions where no row of the warp rises. Hopper
  /// compares three integers at once, and floats that are not negative order as their bits do.
  Value make_room_quickly(const Value& logits) {
    const ThreadValueLayout by_rows{{64, 1}, Layout({{4, 8, 4}, 2}, {{0, 1, 16}, 8})};
    const Values own = fragment(logits, warpgroup_layout(logits.shape()));
    const Values levels = fragment(level, by_rows);
    const auto over_row = [&](size_t row, Value top, const auto& combine) {
      for (size_t i = 2 * row; i < own.size(); i += 4)
        top = combine(combine(top, own[i]), own[i + 1]);
      return top;
    };
    const auto may_rise = [&](size_t row) {
      const Value bound = over_row(row, cast(0, i32), [](const Value& bits, const Value& x) {
        return maximum(bits, bitcast(x, i32));
      });
      return !(bitcast(bound, f32) * scale - levels[row] <= greatest_exponent);
    };
    std::vector<Var> tops(levels.begin(), levels.end());
    for (auto _ : when(vote_any(may_rise(0) || may_rise(1)))) {
      const auto greater = [](const Value& a, const Value& b) { return maximum(a, b, Nan::skip); };
      for (const size_t row : {0, 1}) {
        Value top = over_row(row, own[2 * row], greater);
        for (const int lanes : {1, 2}) top = greater(top, shuffle_xor(top, lanes));
        tops[row] = top * scale;
      }
    }
    return make_room_under(from_fragment({tops[0], tops[1]}, by_rows));
  }

  Value make_room_under(const Value& top) {
    return rise_to(where(top - level > greatest_exponent, type == e4m3 ? top - 6 : top, level));
  }

  /// Counts logits that there is room for, and gives their weights in f32.
  Value weigh(const Value& logits) {
    const Value weights = exp2(logits * scale - level, fast);
    const int64_t parts = sums.shape()[1];
    sums += parts == 1 ? sum(weights, 1, keep_dims)
                       : sum(reshape(weights, {logits.dim(0), -1, parts, 2}), {1, 3});
    return weights;
  }

  Value total() const { return sum(sums, 1, keep_dims); }
  Value log_sum_exp() const { return (level + log2(total(), fast)) * std::numbers::ln2; }
  /// What to multiply the weighted sum by. A row that saw nothing gives zeros.
  Value normaliser() const {
    const Value all = total();
    return where(all == 0, 0, divide(1, all, fast));
  }

  Var level, sums;
  DType type;
  double scale;
};

/// `sums * factor` for wgmma's result, at no cost in a warp whose factors are all 1.
inline Value rescaled(const Value& sums, const Value& factor) {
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
