#include <numbers>

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm.h"

namespace kiln::kernels {
namespace {

Tensor matmul_plain(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  const Tiling t = choose_product_tiling(a.dim(0), b.dim(1), a.dim(1), a.dtype(), {.turns = true});
  a = aligned(a), b = aligned(b);
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  launch({.grid = resident_blocks(), .warps = t.warps, .cluster = t.cluster}, [&] {
    for (auto [i, j] : my_tiles(cdiv(c.dim(0), t.m), cdiv(c.dim(1), t.n))) {
      Var acc = zeros({t.m, t.n}, f32);
      for (Value k : range(cdiv(a.dim(1), t.k)))
        acc = mma(a.tile({t.m, t.k}, {i, k}), b.tile({t.k, t.n}, {k, j}), acc);
      store(c.tile({t.m, t.n}, {i, j}), cast(acc, c.dtype()));
    }
  });
  return c;
}

Values leading(const Tensor& x, int dropped) {
  Values shape = x.shape();
  shape.resize(std::max(0, x.rank() - dropped));
  return shape;
}

void declare_work(const Tensor& a, const Tensor& b, const Tensor& c) {
  const auto bytes = [](const Tensor& x) { return cast(x.numel(), i64) * size_of(x.dtype()); };
  work(2 * cast(c.numel(), i64) * a.dim(-1), bytes(a) + bytes(b) + bytes(c));
}

DType input_type(const Tensor& a, const Tensor& b, bool allow_tf32) {
  const DType type = a.dtype();
  require(b.dtype() == type, "the operands must have one type");
  require(type != boolean && type != e4m3 && type != e5m2, "the operands cannot be bool or fp8");
  return allow_tf32 && type == f32 ? tf32 : type;
}

/// As PyTorch's: vectors, matrices, or batches of them that broadcast. 8-bit integers give i32.
Tensor matmul(Tensor a, Tensor b, bool allow_tf32) {
  require(a.rank() > 0 && b.rank() > 0, "the operands need at least one axis");
  const DType input = input_type(a, b, allow_tf32);
  const Tensor left = a.rank() > 1 ? a : a.expand_dims(0),
               right = b.rank() > 1 ? b : b.expand_dims(1);
  require(left.dim(-1) == right.dim(-2), "the inner extents differ");
  const Values batch = broadcast_shapes(leading(a, 2), leading(b, 2));
  Values shape = batch;
  if (a.rank() > 1) shape.push_back(a.dim(-2));
  if (b.rank() > 1) shape.push_back(b.dim(-1));
  Tensor c = output(shape, size_of(input) == 1 ? i32 : a.dtype());
  declare_work(a, b, c);

  const int batch_axes = static_cast<int>(batch.size());
  const auto batched = [&](const Tensor& x) {
    Values whole = batch;
    whole.insert(whole.end(), {x.dim(-2), x.dim(-1)});
    return x.rank() == 2 ? x.expand_dims(0) : x.broadcast_to(whole).merge_axes(0, batch_axes);
  };
  Tensor result = b.rank() > 1 ? c : c.expand_dims(-1);
  result = (a.rank() > 1 ? result : result.expand_dims(-2)).merge_axes(0, batch_axes);
  gemm(batched(left), batched(right), input, [&](const Value& acc, const ProductTile& tile) {
    store(tile.of(result), cast(acc, c.dtype()));
  });
  return c;
}

/// activation(x weight' + bias) + residual, where the activation is none, ReLU or GELU (by tanh).
/// With `gated`, the rows of `weight` alternate between SwiGLU's gate and its other factor.
Tensor linear(Tensor x, Tensor weight, std::optional<Tensor> bias, std::optional<Tensor> residual,
              bool relu, bool gelu, bool gated) {
  require_float(x);
  require(x.rank() > 0 && weight.rank() == 2, "x needs an axis, and weight two");
  require(x.dim(-1) == weight.dim(1), "x and weight differ in their last extent");
  require(int{relu} + int{gelu} + int{gated} <= 1, "choose at most one of relu, gelu and swiglu");
  const int shrink = gated ? 2 : 1;
  require(weight.dim(0) % shrink == 0, "swiglu needs pairs of rows in weight");
  Values shape = x.shape();
  shape.back() = weight.dim(0) / shrink;
  if (bias) require_shape(*bias, {weight.dim(0)}, "bias needs an element for each row of weight");
  if (residual) require_shape(*residual, shape, "residual must have the result's shape");
  Tensor y = output(shape, x.dtype());
  work(2 * cast(x.numel(), i64) * weight.dim(0),
       (cast(x.numel(), i64) + weight.numel() + y.numel()) * size_of(x.dtype()));

  const auto as_rows = [](const Tensor& t) { return t.merge_axes(0, t.rank() - 1).expand_dims(0); };
  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
  constexpr double gelu_scale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const MathOptions math = math_for(x.dtype());
  gemm(
      as_rows(x), weight.transpose().expand_dims(0), input_type(x, weight, false),
      [&](Value v, const ProductTile& tile) {
        if (bias) v = v + widen(load(tile.columns_of(*bias)));
        if (relu) v = maximum(v, 0);
        if (gelu) v = v * sigmoid(v * (gelu_scale + gelu_scale * 0.044715 * (v * v)), math);
        if (gated) {
          const Values pair = split(reshape(v, {v.dim(0), -1, 2}), 2, 2);
          v = squeeze(pair[0] * sigmoid(pair[0], math) * pair[1], 2);
        }
        if (residual) v = v + widen(load(tile.of(as_rows(*residual), shrink)));
        store(tile.of(as_rows(y), shrink), cast(v, y.dtype()));
      },
      gated);
  return y;
}

}  // namespace

void add_matmul_kernels(std::vector<Kernel>& library) {
  library.push_back(define(
      "linear", linear,
      {"x", "weight", "bias", "residual", {"relu", false}, {"gelu", false}, {"swiglu", false}}));
  library.push_back(define("matmul", matmul, {"a", "b", {"tf32", false}}));
  library.push_back(define("matmul_plain", matmul_plain, {"a", "b"}));
}

}  // namespace kiln::kernels
