#include "kernels/activations.h"

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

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

Value gelu_of(const Value& x, bool approximate, DType type) {
  if (approximate) return tanh_gelu_of(x, math_for(type));
  if (size_of(type) < 4) return x * quick_normal_cdf(x);
  return 0.5 * x * (1 + erf(x * (1 / std::numbers::sqrt2)));
}

auto gelu(Tensor x, bool approximate) {
  require_float(x);
  return row_map({x}, [=, type = x.dtype()](Value v) { return gelu_of(v, approximate, type); });
}

auto relu(Tensor x) {
  require_float(x);
  return row_map({x}, relu_of);
}

auto squared_relu(Tensor x) {
  require_float(x);
  return row_map({x}, [](Value v) {
    const Value kept = relu_of(v);
    return kept * kept;
  });
}

auto gated(const Tensor& gate, const Tensor& up,
           const std::function<Value(const Value&, DType)>& activation) {
  require_float(gate);
  const DType type = result_type(gate, up);
  return row_map({gate, up}, [=](Value g, Value u) { return activation(g, type) * u; },
                 {.types = {type}});
}

auto glu(Tensor gate, Tensor up) {
  return gated(gate, up, [](const Value& g, DType type) { return sigmoid(g, math_for(type)); });
}

auto swiglu(Tensor gate, Tensor up) {
  return gated(gate, up, [](const Value& g, DType type) { return silu_of(g, math_for(type)); });
}

auto geglu(Tensor gate, Tensor up, bool approximate) {
  return gated(gate, up, [=](const Value& g, DType type) { return gelu_of(g, approximate, type); });
}

}  // namespace

void add_activation_kernels(std::vector<Kernel>& library) {
  add_pair(library, define_fused("geglu", geglu, {"gate", "up", {"approximate", true}}));
  add_pair(library, define_fused("glu", glu, {"gate", "up"}));
  add_pair(library, define_fused("gelu", gelu, {"x", {"approximate", false}}));
  add_pair(library, define_fused("relu", relu, {"x"}));
  add_pair(library, define_fused("squared_relu", squared_relu, {"x"}));
  add_pair(library, define_fused("swiglu", swiglu, {"gate", "up"}));
}

}  // namespace kiln::kernels
