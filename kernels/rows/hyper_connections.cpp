// Manifold-constrained hyper-connections (mHC). A token has several residual streams, which a layer
// reads from and writes to with weights, and which a doubly stochastic matrix mixes.

#include <algorithm>
#include <bit>

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

int count_streams(const Value& extent) {
  constexpr int most = 8;
  require(extent >= 1 && extent <= most, "there must be 1 to 8 streams");
  return static_cast<int>(std::clamp<int64_t>(specialize(extent), 1, most));
}

/// A softmax of each row of [matrices, n, n], and then columns and rows scaled in turn to sum to 1.
Value balanced(const Value& logits, int iterations, double eps) {
  const Normalizer row = normalizer(logits);
  Value matrix = exp(logits - row.top) * (1 / row.total) + eps;
  for (int step = 0; step < 2 * iterations - 1; ++step)
    matrix = matrix * (1 / (sum(matrix, step % 2 == 0 ? 1 : 2, keep_dims) + eps));
  return matrix;
}

/// Launches `body` with what gives a block's part of a tensor that is like `logits`.
void for_matrices(const Tensor& logits, int iterations,
                  const std::function<void(const std::function<Tensor(const Tensor&)>&)>& body) {
  require_float(logits);
  require(logits.rank() > 1, "logits must be square matrices");
  require(logits.dim(-1) == logits.dim(-2), "logits must be square matrices");
  require(iterations >= 1 && iterations <= 32, "iterations must be from 1 to 32");
  // A thread holds one element, since the gradient keeps every step's.
  const int n = count_streams(logits.dim(-1)), side = static_cast<int>(std::bit_ceil<unsigned>(n));
  const Shape tile{128 / (side * side), n, n};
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

/// Checks x[..., streams, width] and `weights`[..., streams], and gives the number of streams.
int check_streams(const Tensor& x, const Tensor& weights) {
  require_float(x);
  require_float(weights);
  require(x.rank() > 1, "x must be [..., streams, width]");
  require_shape(weights, x.select(-1, 0).shape(), "the weights must be [..., streams]");
  return count_streams(x.dim(-2));
}

/// A layer's input: the weighted sum of the streams.
RowMapOf<1> mhc_pre(Tensor x, Tensor h_pre) {
  const int n = check_streams(x, h_pre);
  std::vector<RowInput> inputs;
  for (int i = 0; i < n; ++i)
    inputs.insert(inputs.end(), {x.select(-2, i), per_row(h_pre.select(-1, i))});
  const auto function = [](const Values& v) {
    Value total = v[0] * v[1];
    for (size_t i = 2; i < v.size(); i += 2) total = total + v[i] * v[i + 1];
    return Values{total};
  };
  return {inputs, function, {.types = {x.dtype()}}};
}

/// The tensors of `mhc_post_res`, or their gradients, where an undefined one is not wanted.
struct Mixing {
  Tensor x, f_out, h_post, h_res;

  /// `f_out`, the n streams, and for each new stream the weights of those n + 1 rows.
  std::vector<Tensor> parts(int n) const {
    const auto part = [](const Tensor& t, int axis, int i) {
      return t.defined() ? t.select(axis, i) : t;
    };
    std::vector<Tensor> all{f_out};
    for (int i = 0; i < n; ++i) all.push_back(part(x, -2, i));
    for (int to = 0; to < n; ++to) {
      all.push_back(part(h_post, -1, to));
      for (int from = 0; from < n; ++from) all.push_back(part(part(h_res, -2, to), -1, from));
    }
    return all;
  }

  int streams() const {
    const int n = check_streams(x, h_post);
    require_float(f_out);
    require_float(h_res);
    require_shape(f_out, x.select(-2, 0).shape(), "f_out must be [..., width]");
    Values square = h_post.shape();
    square.emplace_back(n);
    require_shape(h_res, square, "h_res must be [..., streams, streams]");
    return n;
  }

  RowMap map(int n) const {
    std::vector<RowInput> inputs;
    for (const Tensor& part : parts(n)) inputs.emplace_back(part, std::ssize(inputs) > n);
    const auto function = [n](const Values& v) {
      Values mixed;
      for (auto weight = v.begin() + n + 1; weight != v.end(); weight += n + 1) {
        Value total = weight[0] * v[0];
        for (int i = 1; i <= n; ++i) total = total + weight[i] * v[i];
        mixed.push_back(total);
      }
      return mixed;
    };
    return {inputs, function};
  }
};

std::vector<Tensor> streams_of(const Tensor& x, int n) {
  std::vector<Tensor> streams;
  for (int i = 0; i < n; ++i) streams.push_back(x.select(-2, i));
  return streams;
}

/// The next streams: h_res x + h_post f_out.
void mhc_post_res(Tensor x, Tensor f_out, Tensor h_post, Tensor h_res) {
  const Mixing mixing{x, f_out, h_post, h_res};
  const int n = mixing.streams();
  mixing.map(n).forward(streams_of(output(x.shape(), x.dtype()), n));
}

void mhc_post_res_backward(Tensor grad, Tensor x, Tensor f_out, Tensor h_post, Tensor h_res) {
  const Mixing mixing{x, f_out, h_post, h_res};
  const int n = mixing.streams();
  require_shape(grad, x.shape(), "grad and x must have one shape");
  const Mixing gradients{output_gradient("x", x), output_gradient("f_out", f_out),
                         output_gradient("h_post", h_post), output_gradient("h_res", h_res)};
  mixing.map(n).backward(streams_of(grad, n), gradients.parts(n));
}

}  // namespace

void add_hyper_connection_kernels(std::vector<Kernel>& library) {
  const ParameterName iterations{"iterations", 20}, eps{"eps", 1e-6};
  library.push_back(define("sinkhorn", sinkhorn, {"logits", iterations, eps}));
  library.push_back(define_backward(library.back(), sinkhorn_backward,
                                    {"grad", "logits", iterations, eps}, {"logits"}));
  add_pair(library, define_fused("mhc_pre", mhc_pre, {"x", "h_pre"}));
  library.push_back(define("mhc_post_res", mhc_post_res, {"x", "f_out", "h_post", "h_res"}));
  library.push_back(define_backward(library.back(), mhc_post_res_backward,
                                    {"grad", "x", "f_out", "h_post", "h_res"},
                                    {"x", "f_out", "h_post", "h_res"}));
}

}  // namespace kiln::kernels
