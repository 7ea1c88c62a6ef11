#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

void check_norm(const Tensor& x, std::initializer_list<Tensor> parameters, int axis) {
  require_float(x);
  require(x.rank() > (axis < 0 ? 0 : axis), "x has too few axes");
  for (const Tensor& parameter : parameters) {
    require_float(parameter);
    require_shape(parameter, {x.dim(axis)},
                  axis < 0 ? "weight and bias must be as long as x's last axis"
                           : "weight and bias need one element for each channel");
  }
}

Value inverse_root(const Value& variance, const Value& eps) {
  return rsqrt(variance + cast(eps, variance.dtype()));
}

Value mean_of(const Value& total, const Tensor& x) {
  return total * (1 / cast(x.dim(-1), total.dtype()));
}

/// As in PyTorch, the default is the epsilon of the type that arithmetic is done in.
Value rms_eps(const OptionalScalar<f64>& given, const Tensor& x) {
  return given.value_or(x.dtype() == f64 ? 0x1p-52 : 0x1p-23);
}

Tensor rms_norm(Tensor x, Tensor weight, OptionalScalar<f64> given_eps) {
  check_norm(x, {weight}, -1);
  const Value eps = rms_eps(given_eps, x);
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  const auto body = [&](Rows& rows) {
    const auto v = [&] { return widen(rows.load(x)); };
    const Value scale = inverse_root(mean_of(rows.sum([&] { return v() * v(); }), x), eps);
    rows.store(y, [&] { return v() * scale * widen(rows.load(weight)); });
  };
  for_rows(x, -1, body, {.per_column = {weight}});
  return y;
}

/// Along a row, `weight` and `bias` repeat each element a multiple of `repeats` times.
void normalize(const Tensor& x, const Tensor& weight, const Tensor& bias, int repeats,
               const Value& eps, const Tensor& y) {
  const auto body = [&](Rows& rows) {
    const auto v = [&] { return widen(rows.load(x)); };
    const Moments row = rows.moments(v);
    const Value scale = inverse_root(row.variance, eps);
    rows.store(y, [&] {
      const Value scaled = (v() - row.mean) * scale * widen(rows.load_repeated(weight, repeats));
      return scaled + widen(rows.load_repeated(bias, repeats));
    });
  };
  // Three f32 chunks take so many registers that wide blocks would be too few on an SM.
  const bool wide = size_of(x.dtype()) == 4 && choose(x.dim(-1) > 65536 && x.dim(-1) <= 131072);
  for_rows(x, -1, body, {.elements_per_thread = wide ? 64 : 0, .per_column = {weight, bias}});
}

Tensor layer_norm(Tensor x, Tensor weight, Tensor bias, Scalar<f64> eps) {
  check_norm(x, {weight, bias}, -1);
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  normalize(x, weight, bias, 1, eps, y);
  return y;
}

/// A layer norm of each group of x[batch, channels, ...], with a weight and bias for each channel.
Tensor group_norm(Tensor x, Tensor weight, Tensor bias, int groups, Scalar<f64> eps) {
  check_norm(x, {weight, bias}, 1);
  require(groups > 0, "groups must be positive");
  require(x.dim(1) % groups == 0, "groups must divide the number of channels");
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  const auto grouped = [&](const Tensor& tensor) {
    return tensor.unflatten(1, {groups, x.dim(1) / groups}).flatten(2, -1);
  };
  const auto spread = [&](Tensor parameter) {
    while (parameter.rank() < x.rank() - 1) parameter = parameter.expand_dims(-1);
    return grouped(parameter.broadcast_to(x.shape()));
  };
  const int repeats = x.rank() > 2 && choose(x.flatten(2, -1).dim(2) % 8 == 0) ? 8 : 1;
  normalize(grouped(x), spread(weight), spread(bias), repeats, eps, grouped(y));
  return y;
}

/// The gradients of x and weight; with `centred`, those of a layer norm, and of its bias too.
void norm_backward(Tensor grad, Tensor x, Tensor weight, const Value& eps, bool centred) {
  check_norm(x, {weight}, -1);
  require_float(grad);
  require_shape(grad, x.shape(), "grad and x must have one shape");
  const Tensor dx = output(x.shape(), x.dtype(), {.in_place = true});
  std::vector<Tensor> sums = {output(weight.shape(), weight.dtype())};
  if (centred) sums.push_back(output(weight.shape(), weight.dtype()));

  const auto gradients = [&](Rows& rows) {
    const auto v = [&] {
      rows.load(grad);  // Starts it early.
      return widen(rows.load(x));
    };
    const auto scaled = [&] {
      const Value g = widen(rows.load(grad));
      return g * widen(rows.load(weight));
    };
    const auto about_zero = [&] {
      const Values totals = rows.sums([&] { return Values{v() * v(), v() * scaled()}; });
      return Moments{.variance = mean_of(totals[0], x), .covariance = mean_of(totals[1], x)};
    };
    const Moments row = centred ? rows.moments(v, scaled) : about_zero();
    const Value scale = inverse_root(row.variance, eps), slope = row.covariance * scale;
    const auto normal = [&] { return (centred ? v() - row.mean : v()) * scale; };
    rows.store(dx, [&] {
      rows.add_to_columns(0, widen(rows.load(grad)) * normal());
      if (centred) rows.add_to_columns(1, rows.load(grad));
      const Value along = scaled() - normal() * slope;
      return (centred ? along - row.other_mean : along) * scale;
    });
  };
  for_rows(x, -1, gradients, {.per_column = {weight}, .column_sums = sums});
}

void layer_norm_backward(Tensor grad, Tensor x, Tensor weight, Scalar<f64> eps) {
  norm_backward(grad, x, weight, eps, true);
}

void rms_norm_backward(Tensor grad, Tensor x, Tensor weight, OptionalScalar<f64> eps) {
  norm_backward(grad, x, weight, rms_eps(eps, x), false);
}

}  // namespace

void add_norm_kernels(std::vector<Kernel>& library) {
  const ParameterName eps{"eps", 1e-5};
  library.push_back(define("group_norm", group_norm, {"x", "weight", "bias", {"groups", 1}, eps}));
  library.push_back(define("layer_norm", layer_norm, {"x", "weight", "bias", eps}));
  library.push_back(
      define("layer_norm_backward", layer_norm_backward, {"grad", "x", "weight", eps}));
  library.push_back(define("rms_norm", rms_norm, {"x", "weight", "eps"}));
  library.push_back(define("rms_norm_backward", rms_norm_backward, {"grad", "x", "weight", "eps"}));
}

}  // namespace kiln::kernels
