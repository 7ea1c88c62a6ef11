#include "kiln/kernels/families.h"
#include "kiln/kernels/statistics.h"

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

Value row_mean(Rows& rows, const Tensor& x, const Rows::Chunk& chunk) {
  const Value total = rows.sum(chunk);
  return total / cast(x.dim(-1), total.dtype());
}

Value inverse_root(const Value& variance, const Value& eps) {
  return rsqrt(variance + cast(eps, variance.dtype()));
}

Value rms_scale(Rows& rows, const Tensor& x, const Value& eps) {
  return inverse_root(row_mean(rows, x, [&] { return widen(rows.load(x)) * widen(rows.load(x)); }),
                      eps);
}

Tensor rms_norm(Tensor x, Tensor weight, Scalar<f64> eps) {
  check_norm(x, {weight}, -1);
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  for_rows(x, -1, [&](Rows& rows) {
    const Value scale = rms_scale(rows, x, eps);
    rows.store(y, [&] { return widen(rows.load(x)) * scale * widen(rows.load(weight)); });
  });
  return y;
}

void normalize(const Tensor& x, const Tensor& weight, const Tensor& bias, const Value& eps,
               const Tensor& y) {
  for_rows(x, -1, [&](Rows& rows) {
    const Moments row = moments_of(rows, x);
    const Value scale = inverse_root(row.variance, eps);
    rows.store(y, [&] {
      return (widen(rows.load(x)) - row.mean) * scale * widen(rows.load(weight)) +
             widen(rows.load(bias));
    });
  });
}

Tensor layer_norm(Tensor x, Tensor weight, Tensor bias, Scalar<f64> eps) {
  check_norm(x, {weight, bias}, -1);
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  normalize(x, weight, bias, eps, y);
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
  normalize(grouped(x), spread(weight), spread(bias), eps, grouped(y));
  return y;
}

/// The gradients of x and weight; with `centred`, those of a layer norm, and of its bias too.
void norm_backward(Tensor grad, Tensor x, Tensor weight, Scalar<f64> eps, bool centred) {
  check_norm(x, {weight}, -1);
  require_float(grad);
  require_shape(grad, x.shape(), "grad and x must have one shape");
  const Tensor dx = output(x.shape(), x.dtype(), {.in_place = true});
  std::vector<Tensor> sums = {output(weight.shape(), weight.dtype())};
  if (centred) sums.push_back(output(weight.shape(), weight.dtype()));

  const auto gradients = [&](Rows& rows) {
    const Moments row = centred ? moments_of(rows, x) : Moments{};
    const Value scale = centred ? inverse_root(row.variance, eps) : rms_scale(rows, x, eps);
    const auto normal = [&] {
      return (centred ? widen(rows.load(x)) - row.mean : widen(rows.load(x))) * scale;
    };
    const auto scaled = [&] { return widen(rows.load(grad)) * widen(rows.load(weight)); };
    const auto terms = [&] {
      return centred ? Values{scaled() * normal(), scaled()} : Values{scaled() * normal()};
    };
    const Values totals = rows.sums(terms);
    const Value share = 1 / cast(x.dim(-1), totals[0].dtype());
    rows.store(dx, [&] {
      rows.add_to_columns(0, widen(rows.load(grad)) * normal());
      if (centred) rows.add_to_columns(1, rows.load(grad));
      const Value along = scaled() - normal() * (totals[0] * share);
      return (centred ? along - totals[1] * share : along) * scale;
    });
  };
  for_rows(x, -1, gradients, {.column_sums = sums});
}

}  // namespace

void add_norm_kernels(std::vector<Kernel>& library) {
  const ParameterName eps{"eps", 1e-5}, rms_eps{"eps", 0x1p-23};
  library.push_back(define("group_norm", group_norm, {"x", "weight", "bias", {"groups", 1}, eps}));
  library.push_back(define("layer_norm", layer_norm, {"x", "weight", "bias", eps}));
  library.push_back(
      define("layer_norm_backward", norm_backward, {"grad", "x", "weight", eps}, true));
  library.push_back(define("rms_norm", rms_norm, {"x", "weight", rms_eps}));
  library.push_back(
      define("rms_norm_backward", norm_backward, {"grad", "x", "weight", rms_eps}, false));
}

}  // namespace kiln::kernels
