// A layer norm of each group of x[batch, channels, ...], with a weight and bias for each channel.

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/map.h"

namespace kiln::kernels {
namespace {

void check_groups(const Tensor& x, const Tensor& weight, const Tensor& bias, int groups) {
  require_float(x);
  require(x.rank() > 1, "x has too few axes");
  for (const Tensor& parameter : {weight, bias}) {
    require_float(parameter);
    require_shape(parameter, {x.dim(1)}, "weight and bias need one element for each channel");
  }
  require(groups > 0, "groups must be positive");
  require(x.dim(1) % groups == 0, "groups must divide the number of channels");
}

/// As [batch, groups, channels of a group, elements of a channel].
Tensor by_channel(const Tensor& x, int groups) {
  return x.merge_axes(2, x.rank() - 2).unflatten(1, {groups, x.dim(1) / groups});
}

Tensor group_norm(Tensor x, Tensor weight, Tensor bias, int groups, Scalar<f64> eps) {
  check_groups(x, weight, bias, groups);
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  const auto grouped = [&](const Tensor& tensor) {
    return tensor.unflatten(1, {groups, x.dim(1) / groups}).flatten(2, -1);
  };
  const auto spread = [&](Tensor parameter) {
    while (parameter.rank() < x.rank() - 1) parameter = parameter.expand_dims(-1);
    return grouped(parameter.broadcast_to(x.shape()));
  };
  const Tensor from = grouped(x), to = grouped(y), scales = spread(weight), shifts = spread(bias);
  // Along a row, the weight and bias repeat each element a multiple of this many times.
  const int repeats = x.rank() > 2 && choose(x.flatten(2, -1).dim(2) % 8 == 0) ? 8 : 1;
  const auto body = [&](Rows& rows) {
    const auto v = [&] { return widen(rows.load(from)); };
    const Moments row = rows.moments(v);
    const Value scale = rsqrt(row.variance + cast(eps, row.variance.dtype()));
    rows.store(to, [&] {
      const Value scaled = (v() - row.mean) * scale * widen(rows.load_repeated(scales, repeats));
      return scaled + widen(rows.load_repeated(shifts, repeats));
    });
  };
  // Three f32 chunks take so many registers that wide blocks would be too few on an SM.
  const bool wide = size_of(x.dtype()) == 4 && choose(from.dim(2) > 65536 && from.dim(2) <= 131072);
  for_rows(from, -1, body, {.elements_per_thread = wide ? 64 : 0});
  return y;
}

/// Statistics are of groups and weights of channels, so no one kind of row serves. The norm is two
/// functions, of a channel and of a group, whose derivatives are chained. Each takes the channel's
/// mean as a constant where it only shifts x there and back.
void group_norm_backward(Tensor grad, Tensor x, Tensor weight, int groups, Scalar<f64> eps) {
  check_groups(x, weight, weight, groups);
  require_float(grad);
  require_shape(grad, x.shape(), "grad and x must have one shape");
  const Tensor dx = output_gradient("x", x, {.in_place = true});
  const Tensor dw = output_gradient("weight", weight), db = output_gradient("bias", weight);
  if (choose(x.numel() == 0)) {
    for (const Tensor& gradient : {dw, db})
      if (gradient.defined())
        map_elements({weight}, {gradient},
                     [](const Values& v) { return Values{zeros_like(v[0])}; });
    return;
  }
  const Tensor rows = by_channel(x, groups), grads = by_channel(grad, groups);
  const auto grouped = [&](const Tensor& parameter) {
    return parameter.defined() ? parameter.unflatten(0, {groups, rows.dim(2)}) : parameter;
  };
  const auto of_channels = [&] {
    std::array<Tensor, 4> tensors;
    for (Tensor& tensor : tensors)
      tensor = workspace(rows.select(3, 0).shape(), arithmetic_type(x.dtype()));
    return tensors;
  };
  const auto [centres, variances, scales, shifts] = of_channels();
  const auto [d_centres, d_variances, d_scales, d_shifts] = of_channels();

  const auto channel =
      row_map({rows, per_row(scales), per_row(shifts)}, [](Value v, Value scale, Value shift) {
        const Value centred = v - stop_gradient(mean(v));
        return std::array{centred * scale + shift, mean(v), mean(centred * centred)};
      });
  // No gradient depends on the bias, so the weight stands in for it.
  const auto group =
      row_map({centres, variances, grouped(weight), grouped(weight)},
              [=](Value centre, Value variance, Value w, Value b) {
                const Value gap = centre - mean(centre);
                const Value scale = w * rsqrt(mean(variance + gap * gap) + cast(eps, gap.dtype()));
                return std::array{scale, (stop_gradient(centre) - mean(centre)) * scale + b};
              });
  channel.forward_and_backward({{}, centres, variances}, {grads, {}, {}}, {{}, d_scales, d_shifts});
  group.forward_and_backward({scales, {}}, {d_scales, d_shifts},
                             {d_centres, d_variances, grouped(dw), grouped(db)});
  if (dx.defined())
    channel.backward({grads, d_centres, d_variances}, {by_channel(dx, groups), {}, {}},
                     {{}, centres, variances});
}

}  // namespace

void add_group_norm_kernels(std::vector<Kernel>& library) {
  const ParameterName groups{"groups", 1}, eps{"eps", 1e-5};
  library.push_back(define("group_norm", group_norm, {"x", "weight", "bias", groups, eps}));
  library.push_back(define_backward(library.back(), group_norm_backward,
                                    {"grad", "x", "weight", groups, eps}, {"x", "weight", "bias"}));
}

}  // namespace kiln::kernels
