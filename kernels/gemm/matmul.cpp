#include <bit>
#include <numeric>

#include "kernels/activations.h"
#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm.h"
#include "kernels/gemm/product.h"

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
  gemm(batched(left), batched(right), input, store_to(result));
  return c;
}

/// activation(x weight' + bias), where the activation is none, ReLU or GELU (by tanh). With
/// `gated`, the rows of `weight` alternate between SwiGLU's gate and its other factor.
struct Linear {
  Tensor x, weight;
  std::optional<Tensor> bias;
  bool relu, gelu, gated;

  int shrink() const { return gated ? 2 : 1; }

  /// Checks the arguments, and gives the result's shape.
  Values shape() const {
    require_float(x);
    require(x.rank() > 0 && weight.rank() == 2, "x needs an axis, and weight two");
    require(x.dim(-1) == weight.dim(1), "x and weight differ in their last extent");
    require(int{relu} + int{gelu} + int{gated} <= 1, "choose at most one of relu, gelu and swiglu");
    require(weight.dim(0) % shrink() == 0, "swiglu needs pairs of rows in weight");
    if (bias) require_shape(*bias, {weight.dim(0)}, "bias needs an element for each row of weight");
    Values result = x.shape();
    result.back() = weight.dim(0) / shrink();
    return result;
  }

  Value activated(const Value& v) const {
    const MathOptions math = math_for(x.dtype());
    if (!gated) return relu ? relu_of(v) : gelu ? tanh_gelu_of(v, math) : v;
    const Values pair = split(reshape(v, {v.dim(0), -1, 2}), 2, 2);
    return squeeze(silu_of(pair[0], math) * pair[1], 2);
  }

  /// Gives `epilogue` the product plus the bias.
  void multiply(const Tensor& written, const Epilogue& epilogue) const {
    work(2 * cast(x.numel(), i64) * weight.dim(0),
         (cast(x.numel(), i64) + weight.numel() + written.numel()) * size_of(x.dtype()));
    const auto biased = [&](const Value& v, const ProductTile& tile) {
      epilogue(bias ? v + widen(load(tile.columns_of(*bias))) : v, tile);
    };
    gemm(as_rows(x), weight.transpose().expand_dims(0), input_type(x, weight, false), biased,
         gated);
  }

  static Tensor as_rows(const Tensor& t) { return t.merge_axes(0, t.rank() - 1).expand_dims(0); }
};

Tensor linear(Tensor x, Tensor weight, std::optional<Tensor> bias, std::optional<Tensor> residual,
              bool relu, bool gelu, bool gated) {
  const Linear layer{x, weight, bias, relu, gelu, gated};
  const Values shape = layer.shape();
  if (residual) require_shape(*residual, shape, "residual must have the result's shape");
  Tensor y = output(shape, x.dtype());
  layer.multiply(y, [&](const Value& product, const ProductTile& tile) {
    Value v = layer.activated(product);
    if (residual) v = v + widen(load(tile.of(Linear::as_rows(*residual), layer.shrink())));
    store(tile.of(Linear::as_rows(y), layer.shrink()), cast(v, y.dtype()));
  });
  return y;
}

/// The gradient of x weight' + bias, which is computed again, from that of its activation.
Tensor linear_activation_gradient(Tensor grad, Tensor x, Tensor weight, std::optional<Tensor> bias,
                                  bool relu, bool gelu, bool gated) {
  const Linear layer{x, weight, bias, relu, gelu, gated};
  Values shape = layer.shape();
  require_float(grad);
  require_shape(grad, shape, "grad must have the shape of linear's result");
  shape.back() = weight.dim(0);
  Tensor gradient = output(shape, x.dtype());
  layer.multiply(gradient, [&](const Value& product, const ProductTile& tile) {
    const Vjp derived =
        vjp([&](const Values& v) { return Values{layer.activated(v[0])}; }, {product});
    const Value given = load(tile.of(Linear::as_rows(grad), layer.shrink()));
    store(tile.of(Linear::as_rows(gradient)), cast(derived.pullback({given})[0], x.dtype()));
  });
  return gradient;
}

/// total = beta total + alpha a b
void add_matmul(Tensor total, Tensor a, Tensor b, double alpha, double beta) {
  require(a.rank() == 2 && b.rank() == 2, "the operands must be matrices");
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  require_float(a);
  require_float(total);
  require_shape(total, {a.dim(0), b.dim(1)}, "total must have the product's shape");
  declare_work(a, b, total);
  const DType type = total.dtype();
  // TMA adds while the next tile is multiplied, if the card has shared memory to spare for that.
  // Each element has one term, so results repeat.
  const bool by_tma = beta == 1 && target().tma && target().shared_bytes > 128 << 10 &&
                      type != f64 && total.is_contiguous(1) && suits_async_copies(total);
  const auto add = [&](const Value& product, const ProductTile& tile) {
    const Tensor own = tile.of(total.expand_dims(0));
    const Value acc = alpha == 1 ? product : product * alpha;
    if (!by_tma) return store(own, cast(beta == 0 ? acc : acc + beta * widen(load(own)), type));
    constexpr int64_t slice_bytes = 16 << 10;
    const int64_t rows = tile.shape[0];
    const int64_t width = std::gcd(
        tile.shape[1],
        static_cast<int64_t>(std::bit_floor<uint64_t>(slice_bytes / size_of(type) / rows)));
    const Tensor staged = shared({rows, width}, type, "terms");
    for (int64_t first = 0; first < tile.shape[1]; first += width) {
      store(staged, cast(slice(acc, 1, first, width), type));
      wait(copy(staged, total.window({rows, width}, {tile.row, tile.column + first}),
                {.add = true}));
    }
  };
  // A transposed tile could not leave in slices of columns.
  gemm(a.expand_dims(0), b.expand_dims(0), input_type(a, b, false), add, /*mixes_columns=*/true);
}

}  // namespace

void add_matmul_kernels(std::vector<Kernel>& library) {
  library.push_back(define(
      "linear", linear,
      {"x", "weight", "bias", "residual", {"relu", false}, {"gelu", false}, {"swiglu", false}}));
  library.push_back(
      define("linear_activation_gradient", linear_activation_gradient,
             {"grad", "x", "weight", "bias", {"relu", false}, {"gelu", false}, {"swiglu", false}}));
  library.push_back(
      define("add_matmul", add_matmul, {"total", "a", "b", {"alpha", 1.0}, {"beta", 1.0}}));
  library.push_back(define("matmul", matmul, {"a", "b", {"tf32", false}}));
  library.push_back(define("matmul_plain", matmul_plain, {"a", "b"}));
}

}  // namespace kiln::kernels
