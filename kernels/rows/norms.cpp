#include "kernels/activations.h"
#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using Optional = std::optional<Tensor>;

void check_norm(const Tensor& x, std::initializer_list<Optional> parameters) {
  require_float(x);
  require(x.rank() > 0, "x has too few axes");
  for (const Optional& parameter : parameters) {
    if (!parameter) continue;
    require_float(*parameter);
    require_shape(*parameter, {x.dim(-1)}, "weight and bias must be as long as x's last axis");
  }
}

Value inverse_rms(const Value& x, const Value& eps) {
  return rsqrt(mean(x * x) + cast(eps, x.dtype()));
}

/// The offset lets a weight be kept as its distance from 1, as Gemma's is.
Value rms_normed(const Value& x, const Value& weight, const Value& eps, double offset) {
  return x * inverse_rms(x, eps) * (offset == 0 ? weight : weight + offset);
}

auto rms_norm(Tensor x, Tensor weight, OptionalScalar<f64> given_eps, double offset) {
  check_norm(x, {weight});
  // As in PyTorch, the default is the epsilon of the type that arithmetic is done in.
  const Value eps = given_eps.value_or(x.dtype() == f64 ? 0x1p-52 : 0x1p-23);
  return row_map({x, weight}, [=](Value v, Value w) { return rms_normed(v, w, eps, offset); },
                 {.types = {x.dtype()}});
}

auto add_rms_norm(Tensor x, Tensor residual, Tensor weight, Scalar<f64> eps, double offset) {
  check_norm(x, {weight});
  require_float(residual);
  require_shape(residual, x.shape(), "x and residual must have one shape");
  const auto function = [=](Value v, Value r, Value w) {
    const Value h = v + r;
    return std::array{rms_normed(h, w, eps, offset), h};
  };
  return row_map({x, residual, weight}, function, {.types = {x.dtype(), residual.dtype()}});
}

auto gated_rms_norm(Tensor x, Tensor gate, Tensor weight, Scalar<f64> eps, bool gate_first) {
  check_norm(x, {weight});
  require_float(gate);
  require_shape(gate, x.shape(), "x and gate must have one shape");
  const auto function = [=, math = math_for(x.dtype())](Value v, Value g, Value w) {
    return gate_first ? rms_normed(v * silu_of(g, math), w, eps, 0)
                      : rms_normed(v, w, eps, 0) * silu_of(g, math);
  };
  return row_map({x, gate, weight}, function, {.types = {x.dtype()}});
}

auto modulated_rms_norm(Tensor x, Tensor scale, Optional weight, Optional shift, Scalar<f64> eps,
                        double offset) {
  check_norm(x, {weight});
  for (const Tensor& other : {scale, shift.value_or(scale)}) {
    require_float(other);
    require_shape(x, broadcast_shapes(x.shape(), other.shape()),
                  "scale and shift must broadcast to x's shape");
  }
  const auto function = [=](Value v, Value s, std::optional<Value> w, std::optional<Value> b) {
    const Value scaled = (w ? rms_normed(v, *w, eps, offset) : v * inverse_rms(v, eps)) * (1 + s);
    return b ? scaled + *b : scaled;
  };
  return row_map({x, scale, weight, shift}, function, {.types = {x.dtype()}});
}

auto poly_norm(Tensor x, Tensor weight, Tensor bias, Scalar<f64> eps) {
  check_norm(x, {});
  require_shape(weight, {3}, "weight must have three elements");
  require(bias.numel() == 1, "bias must have one element");
  const auto function = [=](Value v, Value w3, Value w2, Value w1, Value b) {
    const Value square = v * v, cube = square * v;
    const auto term = [&](const Value& power, const Value& w) {
      return power * (w * inverse_rms(power, eps));
    };
    return term(cube, w3) + term(square, w2) + term(v, w1) + b;
  };
  return row_map(
      {x, per_row(weight[0]), per_row(weight[1]), per_row(weight[2]), per_row(bias.flatten()[0])},
      function, {.types = {x.dtype()}});
}

/// Dynamic tanh, which stands in for a norm.
auto dyt(Tensor x, Tensor alpha, Tensor gamma, Optional beta) {
  check_norm(x, {gamma, beta});
  require(alpha.numel() == 1, "alpha must have one element");
  // The hardware's tanh is no finer than f16.
  const MathOptions math = x.dtype() == bf16 ? fast : MathOptions{};
  const auto function = [=](Value v, Value a, Value g, std::optional<Value> b) {
    const Value scaled = tanh(a * v, math) * g;
    return b ? scaled + *b : scaled;
  };
  return row_map({x, per_row(alpha.flatten()[0]), gamma, beta}, function, {.types = {x.dtype()}});
}

RowMap layer_norm_map(const Tensor& x, const Tensor& weight, const Tensor& bias, const Value& eps) {
  check_norm(x, {weight, bias});
  const auto function = [=](Value v, Value w, Value b) {
    const Value centred = v - mean(v);
    return centred * inverse_rms(centred, eps) * w + b;
  };
  return row_map({x, weight, bias}, function, {.types = {x.dtype()}});
}

void layer_norm(Tensor x, Tensor weight, Tensor bias, Scalar<f64> eps) {
  layer_norm_map(x, weight, bias, eps).forward(/*in_place=*/true);
}

/// No gradient depends on the bias, so the weight stands in for it.
void layer_norm_backward(Tensor grad, Tensor x, Tensor weight, Scalar<f64> eps) {
  layer_norm_map(x, weight, weight, eps)
      .backward({grad}, {output_gradient("x", x, {.in_place = true}),
                         output_gradient("weight", weight), output_gradient("bias", weight)});
}

}  // namespace

void add_norm_kernels(std::vector<Kernel>& library) {
  const ParameterName eps{"eps", 1e-6}, offset{"offset", 0.0};
  add_pair(library, define_fused("rms_norm", rms_norm, {"x", "weight", "eps", offset}));
  add_pair(library,
           define_fused("add_rms_norm", add_rms_norm, {"x", "residual", "weight", eps, offset}));
  add_pair(library, define_fused("gated_rms_norm", gated_rms_norm,
                                 {"x", "gate", "weight", eps, {"gate_first", false}}));
  add_pair(library, define_fused("modulated_rms_norm", modulated_rms_norm,
                                 {"x", "scale", "weight", "shift", eps, offset}));
  add_pair(library, define_fused("poly_norm", poly_norm, {"x", "weight", "bias", eps}));
  add_pair(library, define_fused("dyt", dyt, {"x", "alpha", "gamma", "beta"}));
  library.push_back(define("layer_norm", layer_norm, {"x", "weight", "bias", {"eps", 1e-5}}));
  library.push_back(define_backward(library.back(), layer_norm_backward,
                                    {"grad", "x", "weight", {"eps", 1e-5}},
                                    {"x", "weight", "bias"}));
}

}  // namespace kiln::kernels
