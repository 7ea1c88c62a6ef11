// A layer norm of each group of x[batch, channels, ...], with a weight and bias for each channel.

#include "kernels/families.h"
#include "kernels/reduction.h"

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

/// Statistics are of groups and weights of channels, so no one kind of row serves. One pass finds
/// each channel's moments, from which all the rest follows, and another gives the gradient of x.
void group_norm_backward(Tensor grad, Tensor x, Tensor weight, int groups, Scalar<f64> eps) {
  check_groups(x, weight, weight, groups);
  require_float(grad);
  require_shape(grad, x.shape(), "grad and x must have one shape");
  const Tensor dx = output_gradient("x", x, {.in_place = true});
  const Tensor dw = output_gradient("weight", weight), db = output_gradient("bias", weight);
  const Tensor rows = by_channel(x, groups), grads = by_channel(grad, groups);
  const DType type = arithmetic_type(x.dtype());
  const auto of_channels = [&](int count) {
    std::vector<Tensor> tensors;
    while (std::ssize(tensors) < count)
      tensors.push_back(workspace(rows.select(3, 0).shape(), type));
    return tensors;
  };

  const std::vector<Tensor> moments = of_channels(4), found = of_channels(6);
  const auto channel = [](Value v, Value g) {
    const Value centred = v - mean(v);
    return std::array{mean(v), mean(centred * centred), mean(g), mean(centred * g)};
  };
  row_map({rows, grads}, channel).forward(moments);

  const auto group = [=, size = rows.dim(3)](Value centre, Value variance, Value g,
                                             Value covariance, Value w) {
    const Value gap = centre - mean(centre),
                scale = rsqrt(mean(variance + gap * gap) + cast(eps, type));
    const Value along = (covariance + g * gap) * scale;  // The mean of grad times the normalised x.
    const auto total = [&](const Value& average) { return where(size == 0, 0, average * size); };
    const auto each = [&](const Value& v) { return broadcast_to(v, w.shape()); };
    return std::array{total(along),
                      total(g),
                      each(mean(centre)),
                      scale * w,
                      each(scale * scale * mean(w * along)),
                      each(scale * mean(w * g))};
  };
  const Tensor weights = weight.unflatten(0, {groups, rows.dim(2)});
  row_map({moments[0], moments[1], moments[2], moments[3], weights}, group).forward(found);

  const Reduction sum{[](const Values& v, const Value&) { return v; }, {cast(0, type)}, add_each};
  if (dw.defined()) reduce_axis({found[0]}, 0, sum, dw);
  if (db.defined()) reduce_axis({found[1]}, 0, sum, db);
  if (!dx.defined()) return;
  const auto element = [](Value g, Value v, Value centre, Value scale, Value slope, Value shift) {
    return g * scale - (v - centre) * slope - shift;
  };
  row_map({grads, rows, per_row(found[2]), per_row(found[3]), per_row(found[4]), per_row(found[5])},
          element)
      .forward({by_channel(dx, groups)});
}

}  // namespace

void add_group_norm_kernels(std::vector<Kernel>& library) {
  const ParameterName groups{"groups", 1}, eps{"eps", 1e-5};
  library.push_back(define("group_norm", group_norm, {"x", "weight", "bias", groups, eps}));
  library.push_back(define_backward(library.back(), group_norm_backward,
                                    {"grad", "x", "weight", groups, eps}, {"x", "weight", "bias"}));
}

}  // namespace kiln::kernels
