// The library's convolutions and their backward kernels: the checks, and the choice of a schedule.

#include <algorithm>
#include <numeric>

#include "kernels/conv/convolution.h"
#include "kernels/families.h"
#include "kernels/gemm/product.h"
#include "kernels/reduction.h"

namespace kiln::kernels {
namespace {

using namespace detail;

constexpr int greatest_setting = 4096, greatest_phases = 64;

Tensor with_channels_last(const Tensor& tensor) {
  std::vector<int> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return tensor.permute(order);
}

/// A setting for all axes, and for the two before the last, their own if they have one.
struct Setting {
  int all;
  std::optional<int> height, depth;

  int on(int axes_after) const {
    return axes_after == 0 ? all : (axes_after == 1 ? height : depth).value_or(all);
  }
};

struct Settings {
  Setting stride, padding, dilation, output_padding;
  int groups;
  bool channels_last, transposed;
};

SpatialAxis checked_axis(const Value& size, const Settings& s, int axes_after) {
  require(size >= 1 && size <= greatest_setting, "the kernel's extents must be from 1 to 4096");
  const SpatialAxis axis{static_cast<int>(specialize(size)), s.stride.on(axes_after),
                         s.padding.on(axes_after),           s.dilation.on(axes_after),
                         s.output_padding.on(axes_after),    s.transposed};
  require(std::min(axis.stride, axis.dilation) >= 1 && axis.padding >= 0 &&
              std::max({axis.stride, axis.dilation, axis.padding}) <= greatest_setting,
          "stride and dilation must be from 1 to 4096, and padding from 0 to 4096");
  require(axis.output_padding >= 0 && axis.output_padding < std::max(axis.stride, axis.dilation),
          "output_padding must be less than the stride or the dilation");
  return axis;
}

Tensor in_our_order(const Tensor& tensor, const Settings& s) {
  return s.channels_last ? tensor : with_channels_last(tensor);
}

/// `result_of` gives the tensor for the result, from its shape in the caller's order.
Convolution checked(Tensor x, Tensor w, const std::optional<Tensor>& bias, const Settings& s,
                    const std::function<Tensor(const Values&)>& result_of) {
  require(x.rank() >= 3 && x.rank() <= 5 && w.rank() == x.rank(),
          "x and weight must both have 1, 2 or 3 spatial axes, and two others");
  require((is_half(x.dtype()) || x.dtype() == f32) && w.dtype() == x.dtype(),
          "x and weight must have one type: f16, bf16 or f32");
  x = in_our_order(x, s), w = in_our_order(w, s);
  require(s.groups >= 1, "groups must be positive");
  require(w.dim(0) % s.groups == 0, "groups must divide the weight's first extent");
  require(x.dim(-1) == (s.transposed ? w.dim(0) : w.dim(-1) * s.groups),
          "x and weight differ in their input channels");
  require(w.numel() > 0, "the weight is empty");
  const Value channels = s.transposed ? w.dim(-1) * s.groups : w.dim(0);
  if (bias) require_shape(*bias, {channels}, "bias must have one element for each output channel");
  require(!bias || bias->dtype() == x.dtype(), "bias must have x's type");

  const int spatial = x.rank() - 2;
  for (const Setting& setting : {s.stride, s.padding, s.dilation, s.output_padding})
    require((spatial > 1 || !setting.height) && (spatial > 2 || !setting.depth),
            "a setting is given for a height or depth that x does not have");
  std::vector<SpatialAxis> axes;
  Values shape{x.dim(0)};
  for (int a = 1; a <= spatial; ++a) {
    axes.push_back(checked_axis(w.dim(a), s, spatial - a));
    shape.push_back(axes.back().output_extent(x.dim(a)));
    require(x.dim(a) > 0 && shape.back() > 0, "the kernel does not fit in x with this padding");
  }
  shape.insert(s.channels_last ? shape.end() : shape.begin() + 1, channels);
  return {x, w, in_our_order(result_of(shape), s), bias, axes, s.groups};
}

void declare_work(const Convolution& c, int passes) {
  const Value coarse = cast((c.is_transposed() ? c.x : c.y).numel(), i64);
  work(2 * passes * coarse * (c.weight.numel() / c.weight.dim(0)),
       (cast(c.x.numel(), i64) + c.weight.numel() + c.y.numel()) * passes * size_of(c.x.dtype()));
}

void convolve(const Convolution& c) {
  for (const SpatialAxis& axis : c.axes)
    require(axis.phases() <= greatest_phases,
            "a stride is at most 64 in a transposed convolution, and for the gradient of x");
  (suits_depthwise(c) ? convolve_depthwise : convolve_by_products)(c);
}

/// The convolution that takes the gradient of c's result to that of its x.
Convolution adjoint_of(const Convolution& c) {
  Convolution adjoint{c.y, c.weight, c.x, {}, c.axes, c.groups};
  for (int a = 1; SpatialAxis& axis : adjoint.axes) {
    axis.transposed = !axis.transposed;
    axis.output_padding = 0;
    // The windows may leave out the end of x, or a transposed convolution may add more than a
    // stride.
    axis.output_padding = static_cast<int>(specialize(c.x.dim(a) - axis.output_extent(c.y.dim(a))));
    ++a;
  }
  return adjoint;
}

void find_gradients(const Tensor& grad, const Tensor& x, const Tensor& weight,
                    const std::optional<Tensor>& bias, const Settings& s) {
  const Convolution c = checked(x, weight, bias, s, [&](const Values& shape) {
    require_shape(grad, shape, "grad must have the shape of the result");
    require(grad.dtype() == x.dtype(), "grad must have x's type");
    return grad;
  });
  const Tensor dx = output_gradient("x", x), dw = output_gradient("weight", weight);
  const Tensor db = output_gradient("bias", bias.value_or(Tensor()));
  declare_work(c, int{dx.defined()} + int{dw.defined()});
  Convolution forward = c;
  forward.y = in_aligned_rows(c.y);
  if (dx.defined()) {
    Convolution adjoint = adjoint_of(forward);
    adjoint.y = in_our_order(dx, s);
    convolve(adjoint);
  }
  if (dw.defined()) {
    Convolution plain = s.transposed ? adjoint_of(forward) : forward;
    plain.weight = in_our_order(dw, s);
    find_weight_gradient(plain);
  }
  if (!db.defined()) return;
  const auto widened = [](const Values& elements, const Value&) {
    return Values{widen(elements[0])};
  };
  reduce_axis({forward.y.flatten(0, -2)}, 0,
              {.lift = widened, .identity = {cast(0, f32)}, .combine = add_each}, db);
}

using Own = std::optional<int>;

/// With `Tensor` for `Grad`, these are the backward kernels.
template <bool transposed, class... Grad>
void with_output_padding(const Grad&... grad, const Tensor& x, const Tensor& weight,
                         const std::optional<Tensor>& bias, int groups, bool channels_last,
                         int stride, Own stride_h, Own stride_d, int padding, Own padding_h,
                         Own padding_d, int dilation, Own dilation_h, Own dilation_d,
                         int output_padding, Own output_padding_h, Own output_padding_d) {
  const Settings settings{{stride, stride_h, stride_d},
                          {padding, padding_h, padding_d},
                          {dilation, dilation_h, dilation_d},
                          {output_padding, output_padding_h, output_padding_d},
                          groups,
                          channels_last,
                          transposed};
  if constexpr (sizeof...(Grad) > 0) {
    find_gradients(grad..., x, weight, bias, settings);
  } else {
    const Convolution c = checked(x, weight, bias, settings,
                                  [&](const Values& shape) { return output(shape, x.dtype()); });
    declare_work(c, 1);
    convolve(c);
  }
}

template <class... Grad>
void conv(const Grad&... grad, const Tensor& x, const Tensor& weight,
          const std::optional<Tensor>& bias, int groups, bool channels_last, int stride,
          Own stride_h, Own stride_d, int padding, Own padding_h, Own padding_d, int dilation,
          Own dilation_h, Own dilation_d) {
  with_output_padding<false, Grad...>(grad..., x, weight, bias, groups, channels_last, stride,
                                      stride_h, stride_d, padding, padding_h, padding_d, dilation,
                                      dilation_h, dilation_d, 0, Own(), Own());
}

}  // namespace

void add_conv_kernels(std::vector<Kernel>& library) {
  std::vector<ParameterName> names = {
      "x",           "weight",        "bias",       {"groups", 1},  {"channels_last", false},
      {"stride", 1}, "stride_h",      "stride_d",   {"padding", 0}, "padding_h",
      "padding_d",   {"dilation", 1}, "dilation_h", "dilation_d"};
  const auto add = [&](const char* name, auto forward, auto backward) {
    library.push_back(define(name, forward, names));
    std::vector<ParameterName> with_grad = names;
    with_grad.insert(with_grad.begin(), "grad");
    library.push_back(
        define_backward(library.back(), backward, with_grad, {"x", "weight", "bias"}));
  };
  add("conv", conv<>, conv<Tensor>);
  names.insert(names.end(), {{"output_padding", 0}, "output_padding_h", "output_padding_d"});
  add("conv_transpose", with_output_padding<true>, with_output_padding<true, Tensor>);
}

}  // namespace kiln::kernels
