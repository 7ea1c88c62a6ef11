#include <algorithm>
#include <numbers>
#include <numeric>

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/map.h"

namespace kiln::kernels {
namespace {

/// PyTorch's rule: floats over integers over bools, then the type that holds both. A tensor with
/// no axes counts only if it is of a higher kind.
DType result_type(const Tensor& x, const Tensor& y) {
  const DType a = x.dtype(), b = y.dtype();
  const auto kind = [](DType type) { return is_float(type) ? 2 : is_integer(type); };
  if (kind(a) != kind(b)) return kind(a) > kind(b) ? a : b;
  if ((x.rank() == 0) != (y.rank() == 0)) return x.rank() == 0 ? b : a;
  if (a == b) return a;
  const DType wider = size_of(a) > size_of(b) ? a : b;
  if (is_float(a)) return size_of(a) == size_of(b) ? f32 : wider;
  if (is_signed(a) == is_signed(b) || (is_signed(wider) && size_of(a) != size_of(b))) return wider;
  return size_of(wider) == 1 ? i16 : size_of(wider) == 2 ? i32 : i64;
}

Tensor unary(const Tensor& x, DType type, const std::function<Value(const Value&)>& function) {
  Tensor y = output(x.shape(), type, {.in_place = true});
  map_elements({x}, {y}, [&](const Values& v) { return Values{function(v[0])}; });
  return y;
}

Tensor binary(const Tensor& a, const Tensor& b,
              Value (*function)(const Value&, const Value&, DType)) {
  const DType type = result_type(a, b);
  Tensor y = output(broadcast_shapes(a.shape(), b.shape()), type, {.in_place = true});
  map_elements({a, b}, {y}, [&](const Values& v) {
    return Values{function(widen(cast(v[0], type)), widen(cast(v[1], type)), type)};
  });
  return y;
}

Tensor copy_kernel(Tensor x) {
  return unary(x, x.dtype(), [](const Value& v) { return v; });
}

Tensor cast_kernel(Tensor x, DType type, bool saturating) {
  return unary(x, type, [=](const Value& v) { return saturating ? cast(v, type, saturate) : v; });
}

Tensor add_kernel(Tensor x, Tensor y) {
  return binary(x, y, [](const Value& a, const Value& b, DType type) {
    return type == boolean ? a || b : a + b;
  });
}

/// The gradients of SwiGLU's two inputs.
void swiglu_backward(Tensor grad, Tensor gate, Tensor up) {
  require_float(gate);
  for (const Tensor& other : {grad, up})
    require_shape(other, gate.shape(), "grad, gate and up must have one shape");
  const Tensor of_gate = output(gate.shape(), gate.dtype()), of_up = output(up.shape(), up.dtype());
  map_elements({grad, gate, up}, {of_gate, of_up}, [&](const Values& v) {
    const Value g = widen(v[1]), s = sigmoid(g, math_for(gate.dtype())), scaled = widen(v[0]) * s;
    return Values{scaled * widen(v[2]) * (1 + g * (1 - s)), scaled * g};
  });
}

Tensor swiglu(Tensor gate, Tensor up) {
  require_float(gate);
  return binary(gate, up, [](const Value& g, const Value& u, DType type) {
    return g * sigmoid(g, math_for(type)) * u;
  });
}

/// The normal distribution's CDF to within 1e-7, in half of `erf`'s instructions, by formula
/// 26.2.17 of Abramowitz and Stegun.
Value quick_normal_cdf(const Value& x) {
  const Value t = divide(1.0, 1 + 0.2316419 * abs(x), fast);
  Value series = 0;
  for (const double b : {1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530})
    series = (series + b * std::numbers::inv_sqrtpi / std::numbers::sqrt2) * t;
  const Value tail = series * exp2(x * x * (-0.5 * std::numbers::log2e), fast);
  return where(x < 0, tail, 1 - tail);
}

Tensor gelu(Tensor x, bool approximate) {
  require_float(x);
  return unary(x, x.dtype(), [&](const Value& element) {
    const Value v = widen(element);
    // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    constexpr double scale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    if (approximate)
      return v * sigmoid(v * (scale + scale * 0.044715 * (v * v)), math_for(x.dtype()));
    if (size_of(x.dtype()) < 4) return v * quick_normal_cdf(v);
    return 0.5 * v * (1 + erf(v * (1 / std::numbers::sqrt2)));
  });
}

/// Element i is dropped by word i % 4 of Philox at counter i / 4, so the same seed on a gradient
/// is the backward pass. A default seed would give every call the same mask.
Tensor dropout(Tensor x, double p, Scalar<i64> seed) {
  require_float(x);
  require(p >= 0 && p <= 1, "p must be from 0 to 1");
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  constexpr int64_t tile = 2048;
  launch({.grid = cdiv(x.numel(), tile), .warps = 4}, [&] {
    const Value v = widen(load(x.flatten().tile({tile}, {block()})));
    const auto [a, b, c, d] = philox(seed, block() * (tile / 4) + arange(tile / 4));
    const Value bits = reshape(stack({a, b, c, d}, 1), {tile});
    const Value kept = bits >= cast(static_cast<int64_t>(std::min(p * 0x1p32, 0x1p32 - 1)), u32);
    const Value scale = where(kept, cast(p < 1 ? 1 / (1 - p) : 0, v.dtype()), 0);
    store(y.flatten().tile({tile}, {block()}), cast(v * scale, y.dtype()));
  });
  return y;
}

Tensor transpose_kernel(Tensor x, int axis0, int axis1) {
  if (x.rank() < 2) return copy_kernel(x);
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.at(checked_axis(x, axis0)), order.at(checked_axis(x, axis1)));
  const Tensor swapped = x.permute(order);
  Tensor y = output(swapped.shape(), x.dtype());
  map_elements({swapped}, {y}, [](const Values& v) { return v; });
  return y;
}

/// Rotates pairs of the last axis: element i with i + half, or with `interleaved` its neighbour.
Tensor rope(Tensor x, Tensor cos, Tensor sin, bool interleaved) {
  require_float(x);
  require(x.rank() > 0, "x needs an axis to rotate");
  require(x.dim(-1) % 2 == 0, "x's last extent must be even");
  const Value half =
      choose(x.dim(-1) % 16 == 0) ? assume_multiple(x.dim(-1) / 2, 8) : x.dim(-1) / 2;
  const auto part = [&](const Tensor& tensor, int which) {
    return interleaved ? tensor.unflatten(-1, {half, 2}).select(-1, which)
                       : tensor.unflatten(-1, {2, half}).select(-2, which);
  };
  const Tensor first = part(x, 0);
  for (const Tensor& table : {cos, sin})
    require_shape(first, broadcast_shapes(first.shape(), table.shape()),
                  "cos and sin must broadcast to x's shape with its last extent halved");
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  map_elements({first, part(x, 1), cos, sin}, {part(y, 0), part(y, 1)}, [](const Values& v) {
    const Value a = widen(v[0]), b = widen(v[1]), c = widen(v[2]), s = widen(v[3]);
    return Values{a * c - b * s, b * c + a * s};
  });
  return y;
}

}  // namespace

void add_elementwise_kernels(std::vector<Kernel>& library) {
  library.push_back(define("add", add_kernel, {"x", "y"}));
  library.push_back(define("cast", cast_kernel, {"x", {"to", f32}, {"saturate", false}}));
  library.push_back(define("copy", copy_kernel, {"x"}));
  library.push_back(define("dropout", dropout, {"x", {"p", 0.5}, "seed"}));
  library.push_back(define("gelu", gelu, {"x", {"approximate", false}}));
  library.push_back(define("rope", rope, {"x", "cos", "sin", {"interleaved", false}}));
  library.push_back(define("swiglu", swiglu, {"gate", "up"}));
  library.push_back(define("swiglu_backward", swiglu_backward, {"grad", "gate", "up"}));
  library.push_back(define("transpose", transpose_kernel, {"x", {"axis0", -2}, {"axis1", -1}}));
}

}  // namespace kiln::kernels
