// The coefficients of hyper-connections: a projection of a token's streams, and Sinkhorn's
// iteration.

#include <bit>

#include "kernels/families.h"
#include "kernels/reduction.h"
#include "kernels/rows/hyper_connections.h"

namespace kiln::kernels {
namespace {

using Optional = std::optional<Tensor>;

/// A softmax of each row of [matrices, n, n], and then columns and rows scaled in turn to sum to 1.
Value balanced(const Value& logits, int iterations, double eps) {
  const Normalizer row = normalizer(logits);
  Value matrix = exp(logits - row.top) * (1 / row.total) + eps;
  for (int step = 0; step < 2 * iterations - 1; ++step)
    matrix = matrix * (1 / (sum(matrix, step % 2 == 0 ? 1 : 2, keep_dims) + eps));
  return matrix;
}

/// For a block of four warps. A thread holds one element, since the gradient keeps every step's.
int matrices_in_block(int n, int iterations) {
  require(iterations >= 1 && iterations <= 32, "iterations must be from 1 to 32");
  const int side = static_cast<int>(std::bit_ceil<unsigned>(n));
  return 128 / (side * side);
}

/// Launches `body` with what gives a block's part of a tensor that is like `logits`.
void for_matrices(const Tensor& logits, int iterations,
                  const std::function<void(const std::function<Tensor(const Tensor&)>&)>& body) {
  require_float(logits);
  require(logits.rank() > 1, "logits must be square matrices");
  require(logits.dim(-1) == logits.dim(-2), "logits must be square matrices");
  const int n = count_streams(logits.dim(-1));
  const Shape tile{matrices_in_block(n, iterations), n, n};
  const auto stacked = [](const Tensor& x) { return x.merge_axes(0, x.rank() - 2); };
  launch({.grid = cdiv(stacked(logits).dim(0), tile[0]), .warps = 4},
         [&] { body([&](const Tensor& x) { return stacked(x).tile(tile, {block(), 0, 0}); }); });
}

Tensor sinkhorn(Tensor logits, int iterations, double eps) {
  Tensor y = output(logits.shape(), logits.dtype());
  for_matrices(logits, iterations, [&](const auto& own) {
    store(own(y), cast(balanced(widen(load(own(logits))), iterations, eps), y.dtype()));
  });
  return y;
}

void sinkhorn_backward(Tensor grad, Tensor logits, int iterations, double eps) {
  require_float(grad);
  require_shape(grad, logits.shape(), "grad and logits must have one shape");
  const Tensor dx = output(logits.shape(), logits.dtype());
  for_matrices(logits, iterations, [&](const auto& own) {
    const auto function = [&](const Values& v) { return Values{balanced(v[0], iterations, eps)}; };
    const Vjp derived = vjp(function, {widen(load(own(logits)))});
    store(own(dx), cast(derived.pullback({load(own(grad))})[0], dx.dtype()));
  });
}

/// The linear part of `mhc_coeffs`. It gives a row for each token: the product of its streams with
/// phi, and then the sum of their squares.
class Projection {
 public:
  Projection(const Tensor& x, const Tensor& phi) : x_(flat(x)), phi_(phi) {
    require_float(phi);
    const int n = count_streams(x.dim(-2));
    count_ = n * (n + 2);
    require_shape(phi, {x_.dim(1), count_},
                  "phi must be [streams * width, streams * (streams + 2)]");
  }

  /// Blocks share out the width too, since the tokens alone may be too few to fill the GPU.
  void forward(const Tensor& rows) const {
    const Value across = cdiv(x_.dim(0), tokens), steps = cdiv(x_.dim(1), depth());
    const Value shares = clamp(enough_blocks / maximum(across, 1), 1, maximum(steps, 1));
    const Tensor parts = workspace({shares, x_.dim(0), count_ + 1}, rows.dtype());
    launch({.grid = {across, shares}, .warps = 4, .stages = 3}, [&] {
      Var products = zeros({tokens, padded()}, rows.dtype());
      Var squares = zeros({tokens, 1}, rows.dtype());
      for (Value k : range(block(1), steps, shares)) {
        const Values terms = function({load(x_tile(x_, block(0), k)), weights(k)});
        products += terms[0];
        squares += terms[1];
      }
      const std::array<Tensor, 2> to = row_tiles(parts[block(1)], block(0));
      store(to[0], products);
      store(to[1], squares);
    });
    sum_axis(parts, 0, rows);
  }

  void backward(const Tensor& d_rows, const Tensor& dx, const Tensor& d_phi) const {
    const Value across = cdiv(x_.dim(0), tokens), steps = cdiv(x_.dim(1), depth());
    const Value shares = clamp(enough_blocks / maximum(steps, 1), 1, maximum(across, 1));
    const Tensor parts = workspace({shares, x_.dim(1), count_}, d_rows.dtype());
    launch({.grid = {steps, shares}, .warps = 4, .stages = 3}, [&] {
      const Value own = weights(block(0));
      Var total = zeros(own.shape(), parts.dtype());
      for (Value i : range(block(1), across, shares)) {
        const std::array<Tensor, 2> given = row_tiles(d_rows, i);
        const Values found = vjp(function, {load(x_tile(x_, i, block(0))), own})
                                 .pullback({load(given[0]), load(given[1])});
        if (dx.defined()) store(x_tile(flat(dx), i, block(0)), cast(found[0], dx.dtype()));
        total += found[1];
      }
      if (d_phi.defined()) store(parts.tile(own.shape(), {block(1), block(0), 0}), total);
    });
    if (d_phi.defined()) sum_axis(parts, 0, d_phi);
  }

 private:
  static constexpr int64_t tokens = 64, enough_blocks = 512;

  static Values function(const Values& v) {
    const Value x = widen(v[0]);
    return {mma(v[0], v[1]), sum(x * x, 1, keep_dims)};
  }

  static Tensor flat(const Tensor& x) {
    require_float(x);
    require(x.rank() > 1, "x must be [..., streams, width]");
    return x.flatten(-2, -1).merge_axes(0, x.rank() - 2);
  }

  int64_t depth() const { return size_of(x_.dtype()) == 2 ? 128 : 32; }
  int64_t padded() const { return cdiv(count_, 16) * 16; }
  Tensor x_tile(const Tensor& x, const Value& i, const Value& k) const {
    return x.tile({tokens, depth()}, {i, k});
  }
  Value weights(const Value& k) const {
    return cast(load(phi_.tile({depth(), padded()}, {k, 0})), x_.dtype());
  }
  std::array<Tensor, 2> row_tiles(const Tensor& rows, const Value& i) const {
    return {rows.slice(1, 0, count_).tile({tokens, padded()}, {i, 0}),
            rows.tile({tokens, 1}, {i, count_})};
  }

  Tensor x_, phi_;
  int64_t count_ = 0;
};

/// The rest of `mhc_coeffs`: from a block's projected rows to its h_pre, h_post and h_res.
struct Gates {
  Tensor x, bias;
  std::array<Tensor, 3> alphas;
  int iterations;
  double rms_eps, pre_eps, sinkhorn_eps, post_mult;
  int n = count_streams(x.dim(-2)), tokens = matrices_in_block(n, iterations);

  /// Of a row for each token.
  Values shape(const Values& row) const {
    Values all = x.select(-1, 0).select(-1, 0).shape();
    all.insert(all.end(), row.begin(), row.end());
    return all;
  }
  Values projected_shape() const { return shape({n * (n + 2) + 1}); }
  Values shape_of(int result) const { return result < 2 ? shape({n}) : shape({n, n}); }
  Value blocks() const { return cdiv(x.select(-1, 0).select(-1, 0).numel(), tokens); }
  Tensor as_rows(const Tensor& t) const {
    return t.flatten(x.rank() - 2, -1).merge_axes(0, x.rank() - 2);
  }

  /// `count` rows as a tile of matrices. Part 0 is for h_pre, 1 for h_post and 2 for h_res, and 3
  /// is the sum of squares.
  Tensor part(const Tensor& rows, int which, int64_t count, const Value& i) const {
    if (which == 3) return rows.expand_dims(1).tile({count, 1, 1}, {i, 0, n * (n + 2)});
    return matrices(rows.slice(1, which * n, which < 2 ? n : n * n), which, count, i);
  }
  Tensor matrices(const Tensor& rows, int which, int64_t count, const Value& i) const {
    const int height = which < 2 ? 1 : n;
    return rows.unflatten(1, {height, n}).tile({count, height, n}, {i, 0, 0});
  }

  /// The four parts of the block's rows, the bias's three, and the alphas.
  Values operands(const Tensor& rows) const {
    require_float(bias);
    require_shape(bias, {n * (n + 2)}, "bias needs an element for each column of phi");
    Values all;
    for (int i = 0; i < 4; ++i) all.push_back(load(part(rows, i, tokens, block()), {.padding = 1}));
    for (int i = 0; i < 3; ++i) all.push_back(widen(load(part(bias.expand_dims(0), i, 1, 0))));
    for (const Tensor& alpha : alphas) {
      require(alpha.numel() == 1 && is_float(alpha.dtype()), "each alpha must be one float");
      all.push_back(widen(load(alpha.flatten()[0])));
    }
    return all;
  }

  Values operator()(const Values& v) const {
    const Value scale = rsqrt(v[3] / cast(x.dim(-1) * n, v[3].dtype()) + rms_eps);
    const auto logits = [&](int i) { return v[i] * scale * v[7 + i] + v[4 + i]; };
    return {sigmoid(logits(0)) + pre_eps, sigmoid(logits(1)) * post_mult,
            balanced(logits(2), iterations, sinkhorn_eps)};
  }
};

void mhc_coeffs(Tensor x, Tensor phi, Tensor bias, Tensor alpha_pre, Tensor alpha_post,
                Tensor alpha_res, int iterations, double rms_eps, double pre_eps,
                double sinkhorn_eps, double post_mult) {
  const Projection projection(x, phi);
  const Gates gates{x,
                    bias,
                    {alpha_pre, alpha_post, alpha_res},
                    iterations,
                    rms_eps,
                    pre_eps,
                    sinkhorn_eps,
                    post_mult};
  const DType type = arithmetic_type(x.dtype());
  std::vector<Tensor> results;
  for (int i = 0; i < 3; ++i) results.push_back(gates.as_rows(output(gates.shape_of(i), type)));
  const Tensor rows = gates.as_rows(output(gates.projected_shape(), type));
  projection.forward(rows);
  launch({.grid = gates.blocks(), .warps = 4}, [&] {
    const Values found = gates(gates.operands(rows));
    for (int i = 0; i < 3; ++i)
      store(gates.matrices(results[i], i, gates.tokens, block()), cast(found[i], type));
  });
}

void mhc_coeffs_backward(Tensor grad, Optional grad1, Optional grad2, Optional grad3, Tensor out3,
                         Tensor x, Tensor phi, Tensor bias, Tensor alpha_pre, Tensor alpha_post,
                         Tensor alpha_res, int iterations, double rms_eps, double pre_eps,
                         double sinkhorn_eps, double post_mult) {
  const Projection projection(x, phi);
  const Gates gates{x,
                    bias,
                    {alpha_pre, alpha_post, alpha_res},
                    iterations,
                    rms_eps,
                    pre_eps,
                    sinkhorn_eps,
                    post_mult};
  const std::array grads{Optional(grad), grad1, grad2, grad3};
  for (int i = 0; i < 4; ++i)
    if (grads[i])
      require_shape(*grads[i], i < 3 ? gates.shape_of(i) : gates.projected_shape(),
                    "a gradient must have the shape of its output");
  require_shape(out3, gates.projected_shape(), "out3 must be the forward kernel's last output");
  const Tensor dx = output_gradient("x", x), d_phi = output_gradient("phi", phi);
  const std::array totals{output_gradient("bias", bias), output_gradient("alpha_pre", alpha_pre),
                          output_gradient("alpha_post", alpha_post),
                          output_gradient("alpha_res", alpha_res)};
  const DType type = arithmetic_type(x.dtype());
  const Tensor rows = gates.as_rows(out3), d_rows = workspace(rows.shape(), type);
  const Tensor of_bias = workspace({gates.blocks(), bias.numel()}, type),
               of_alphas = workspace({3, gates.blocks()}, type);
  launch({.grid = gates.blocks(), .warps = 4}, [&] {
    Values given;
    for (int i = 0; i < 3; ++i)
      given.push_back(grads[i]
                          ? load(gates.matrices(gates.as_rows(*grads[i]), i, gates.tokens, block()))
                          : Value());
    const Values found = vjp(gates, gates.operands(rows)).pullback(given);
    for (int i = 0; i < 4; ++i) {
      const auto own = [&](const Tensor& t) { return gates.part(t, i, gates.tokens, block()); };
      store(own(d_rows),
            cast(grad3 ? found[i] + load(own(gates.as_rows(*grad3))) : found[i], type));
    }
    for (int i = 0; i < 3; ++i) {
      store(gates.part(of_bias, i, 1, block()), cast(found[4 + i], type));
      store(of_alphas[i][block()], cast(found[7 + i], type));
    }
  });
  for (int i = 0; i < 4; ++i)
    if (totals[i].defined()) sum_axis(i == 0 ? of_bias : of_alphas[i - 1], 0, totals[i]);
  if (dx.defined() || d_phi.defined()) projection.backward(d_rows, dx, d_phi);
}

}  // namespace

void add_hyper_coefficient_kernels(std::vector<Kernel>& library) {
  const ParameterName iterations{"iterations", 20}, eps{"eps", 1e-6};
  library.push_back(define("sinkhorn", sinkhorn, {"logits", iterations, eps}));
  library.push_back(define_backward(library.back(), sinkhorn_backward,
                                    {"grad", "logits", iterations, eps}, {"logits"}));
  std::vector<ParameterName> names{"x",
                                   "phi",
                                   "bias",
                                   "alpha_pre",
                                   "alpha_post",
                                   "alpha_res",
                                   iterations,
                                   {"rms_eps", 1e-6},
                                   {"pre_eps", 0.0},
                                   {"sinkhorn_eps", 1e-6},
                                   {"post_mult", 2.0}};
  library.push_back(define("mhc_coeffs", mhc_coeffs, names));
  names.insert(names.begin(), {"grad", "grad1", "grad2", "grad3", "out3"});
  library.push_back(define_backward(library.back(), mhc_coeffs_backward, names,
                                    {"x", "phi", "bias", "alpha_pre", "alpha_post", "alpha_res"}));
}

}  // namespace kiln::kernels
