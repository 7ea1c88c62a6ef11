// Manifold-constrained hyper-connections (mHC). A token has several residual streams, which a layer
// reads from and writes to with weights, and which a doubly stochastic matrix mixes.

#include "kernels/rows/hyper_connections.h"

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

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
  add_pair(library, define_fused("mhc_pre", mhc_pre, {"x", "h_pre"}));
  library.push_back(define("mhc_post_res", mhc_post_res, {"x", "f_out", "h_post", "h_res"}));
  library.push_back(define_backward(library.back(), mhc_post_res_backward,
                                    {"grad", "x", "f_out", "h_post", "h_res"},
                                    {"x", "f_out", "h_post", "h_res"}));
}

}  // namespace kiln::kernels
