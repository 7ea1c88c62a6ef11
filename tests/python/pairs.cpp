// Kernels that have backward kernels, and mistakes in them.
#include <kiln/kernels/fused.h>

using namespace kiln;

namespace {

auto add_norm(Value x, Value residual, Value weight, double eps) {
  const Value h = x + residual;
  return std::tuple{h * rsqrt(mean(h * h) + eps) * weight, h};
}

/// Functions compose by calling.
auto add_norm_quantize(Value x, Value residual, Value weight) {
  const auto [y, h] = add_norm(x, residual, weight, 0.5);
  const Value scale = max(abs(y)) / 127;
  return std::tuple{cast(round(y / scale), i8), scale, h};
}

Tensor square(Tensor x, Scalar<f32> scale) {
  Tensor y = output(x.shape(), x.dtype());
  launch({.grid = cdiv(x.dim(0), 128)}, [&] {
    const Value v = load(x.tile({128}, {block()}));
    store(y.tile({128}, {block()}), scale * v * v);
  });
  return y;
}

/// With `overlooked`, the last element is a percent off.
template <bool overlooked>
void square_backward(Tensor grad, Tensor y, Tensor x) {
  const Tensor dx = output(x.shape(), x.dtype());
  launch({.grid = cdiv(x.dim(0), 128)}, [&] {
    const auto own = [](const Tensor& t) { return t.tile({128}, {block()}); };
    const Value twice = where(overlooked && coords(own(x), 0) == x.dim(0) - 1, 2.02, 2.0);
    store(own(dx), twice * load(own(grad)) * load(own(y)) / load(own(x)));
  });
}

auto half_of(Tensor x) {
  return row_map({x.slice(0, 0, x.dim(0) / 2)}, [](Value v) { return v; });
}

auto transposed(Tensor x) {
  return row_map({x.transpose()}, [](Value v) { return v * v; });
}

auto peeking(Tensor x) {
  return row_map({x}, [=](Value v) { return v * load(x[0]); });
}

const Kernel kernels[] = {
    define_fused("add_norm", add_norm, {"x", "residual", "weight", {"eps", 0.5}}),
    define_fused("add_norm_quantize", add_norm_quantize, {"x", "residual", "weight"}),
    define_backward(define("square", square, {"x", {"scale", 3.0}}), square_backward<false>,
                    {"grad", "y", "x"}, {"x"}),
    define_backward(define("wrong", square, {"x", {"scale", 3.0}}), square_backward<true>,
                    {"grad", "y", "x"}, {"x"}),
    // Its name alone does not pair a kernel.
    define("unpaired", square, {"x", {"scale", 3.0}}),
    define("unpaired_backward", square_backward<false>, {"grad", "y", "x"}),
    define_fused("by_extent", [](Value x) { return x / x.dim(0); }, {"x"}),
    define_fused("running", [](Value x) { return cumsum(x, 0); }, {"x"}),
    define_fused("half_of", half_of, {"x"}),
    define_fused("transposed", transposed, {"x"}),
    define_fused("peeking", peeking, {"x"}),
};

}  // namespace
