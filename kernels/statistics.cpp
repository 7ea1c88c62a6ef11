#include "kiln/kernels/statistics.h"

namespace kiln::kernels {
namespace {

/// A stretch that is all -infinity must count for nothing, but -infinity - -infinity is NaN.
Value finite_base(const Value& top) { return where(top == -infinity, 0, top); }

}  // namespace

Normalizer normalizer_of(Rows& rows, const Tensor& x) {
  const MathOptions math = math_for(x.dtype());
  const auto of_chunk = [&] {
    const Value v = widen(rows.load(x, -infinity));
    // A NaN still reaches the total.
    const Value top = finite_base(max(v, 1, {.keep_dims = true, .nan = Nan::skip}));
    return Values{top, sum(exp(v - top, math), 1, keep_dims)};
  };
  const auto merge = [&](const Values& a, const Values& b) {
    const Value top = where(a[1] == 0, b[0], where(b[1] == 0, a[0], maximum(a[0], b[0])));
    const auto rescaled = [&](const Values& part) {
      return where(part[1] == 0, 0, part[1] * exp(part[0] - top, math));
    };
    return Values{top, rescaled(a) + rescaled(b)};
  };
  const Values row = rows.reduce(of_chunk, {0, 0}, merge);
  return {row[0], row[1]};
}

// Each chunk is centred on its own mean, and chunks merge by the formula of Chan, Golub and
// LeVeque, so that a mean far from zero cancels nothing.
Moments moments_of(Rows& rows, const Tensor& x) {
  const auto of_chunk = [&] {
    const Value v = widen(rows.load(x)), count = cast(rows.count(), v.dtype());
    const Value mean = sum(v, 1, keep_dims) / maximum(count, 1);
    const Value centred = where(rows.inside(), v - mean, 0);
    return Values{broadcast_to(count, mean.shape()), mean, sum(centred * centred, 1, keep_dims)};
  };
  const auto merge = [](const Values& a, const Values& b) {
    const Value count = a[0] + b[0], gap = b[1] - a[1], step = gap * (b[0] / maximum(count, 1));
    return Values{count, a[1] + step, a[2] + b[2] + gap * (step * a[0])};
  };
  const Values row = rows.reduce(of_chunk, {0, 0, 0}, merge);
  return {row[1], row[2] / row[0]};
}

}  // namespace kiln::kernels
