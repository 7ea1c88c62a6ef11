#include "tests/compiler/targets/references.h"

#include <array>
#include <numeric>

#include "tests/kernels/product_reference.h"

// Each takes the settings that its trial has, which are the kernel's defaults unless it says so.
namespace kiln::test {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// Calls `term` with the three indices of each product in a square convolution of stride 1, where
/// `larger` is the input, or if it is transposed, the result.
void for_each_conv_term(const Data& larger, const Data& w, const Data& smaller,
                        const std::function<void(int64_t, int64_t, int64_t)>& term) {
  const int64_t side = w.shape[3], height = smaller.shape[2], width = smaller.shape[3];
  const int64_t depth = w.shape[1] * side * side;
  for (int64_t i = 0; i < std::ssize(smaller.values); ++i) {
    const int64_t plane = i / (height * width);
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t other = plane / w.shape[0] * w.shape[1] + k / (side * side);
      const int64_t row = other * larger.shape[2] + i / width % height + k / side % side;
      term(row * larger.shape[3] + i % width + k % side, plane % w.shape[0] * depth + k, i);
    }
  }
}

template <bool transposed>
void conv(Tensors in, Tensors out) {
  const Data &x = in[0], &w = in[1];
  std::vector<double> y(out[0].values.size());
  for_each_conv_term(transposed ? out[0] : x, w, transposed ? x : out[0],
                     [&](int64_t i, int64_t k, int64_t j) {
                       y[transposed ? i : j] += x.values[transposed ? j : i] * w.values[k];
                     });
  check_close(out[0], y);
}

template <bool transposed>
void conv_backward(Tensors in, Tensors out) {
  const Data &grad = in[0], &x = in[1], &w = in[2];
  conv<!transposed>({grad, w}, out);
  const Data &larger = transposed ? grad : x, &smaller = transposed ? x : grad;
  std::vector<double> dw(w.values.size());
  for_each_conv_term(larger, w, smaller, [&](int64_t i, int64_t k, int64_t j) {
    dw[k] += larger.values[i] * smaller.values[j];
  });
  check_close(out[1], dw);
}

/// The sums over k of `term(group, i, j, k)`, where row i is in `group`.
template <class Term>
Numbers grouped_sums(const Data& a, int64_t columns, const Data& ends, Term term) {
  return sums_of(a.shape[0], columns, a.shape[1], [&](int64_t i, int64_t j, int64_t k) {
    const auto end = std::ranges::upper_bound(ends.values, static_cast<double>(i));
    return at(a, i, k) * term(end - ends.values.begin(), i, j, k);
  });
}

std::vector<Numbers> grouped_product(Tensors in) {
  const Data& b = in[1];
  return {grouped_sums(in[0], b.shape[2], in[2], [&](int64_t group, int64_t, int64_t j, int64_t k) {
    return at(b, group * b.shape[1] + k, j);
  })};
}

void grouped_matmul(Tensors in, Tensors out) { check_close(out[0], grouped_product(in)[0]); }

void grouped_matmul_backward(Tensors in, Tensors out) {
  check_gradients(grouped_product, {in.begin() + 1, in.end()}, in[0], out);
}

/// With one block of columns.
void grouped_scaled_matmul(Tensors in, Tensors out) {
  const Data& b = in[1];
  const auto term = [&](int64_t group, int64_t i, int64_t j, int64_t k) {
    return at(b, group * b.shape[1] + k, j) * at(in[2], i, k / 128) *
           at(in[3], group * in[3].shape[1] + k / 128, 0);
  };
  check_close(out[0], grouped_sums(in[0], b.shape[2], in[4], term), 2e-3);
}

void grouped_int4_matmul(Tensors in, Tensors out) {
  const int64_t columns = in[1].shape[1];
  const auto term = [&](int64_t group, int64_t, int64_t j, int64_t k) {
    return (int4_at(in[1], group * columns + j, k) - 8) *
           at(in[2], group * in[2].shape[1] + k / 128, j);
  };
  check_close(out[0], grouped_sums(in[0], columns, in[3], term));
}

/// The weights of each token's best two experts, and their numbers.
std::vector<Numbers> routes(Tensors in) {
  std::vector<Numbers> found(2);
  for (int64_t token = 0; token < in[0].shape[0]; ++token) {
    const auto logit = [&](int64_t expert) { return at(in[0], token, expert); };
    std::vector<int64_t> order(in[0].shape[1]);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), logit);
    for (const int place : {0, 1}) {
      found[0].push_back(sigmoid(logit(order[place]) - logit(order[1 - place])));
      found[1].push_back(static_cast<double>(order[place]));
    }
  }
  return found;
}

void route_experts(Tensors in, Tensors out) {
  check_close(out[0], routes(in)[0]);
  CHECK(out[1].values == routes(in)[1]);
}

void route_experts_backward(Tensors in, Tensors out) {
  check_gradients(routes, {in[2]}, in[0], out);
}

std::vector<Numbers> mixture(Tensors in) {
  const Data &x = in[0], &experts = in[4];
  const int64_t width = x.shape[1], inner = in[1].shape[2], choices = experts.shape[1];
  const auto project = [&](const Data& weight) {
    return sums_of(
        std::ssize(experts.values), inner, width, [&](int64_t slot, int64_t j, int64_t k) {
          return at(x, slot / choices, k) * at(weight, whole(experts.values[slot]) * width + k, j);
        });
  };
  const std::vector<double> gate = project(in[1]), up = project(in[2]);
  const auto term = [&](int64_t token, int64_t j, int64_t k) {
    const int64_t slot = token * choices + k / inner, unit = token * choices * inner + k;
    return in[5].values[slot] * gate[unit] * sigmoid(gate[unit]) * up[unit] *
           at(in[3], whole(experts.values[slot]) * inner + k % inner, j);
  };
  return {sums_of(x.shape[0], width, choices * inner, term)};
}

// The hidden units, and each expert's result, are rounded to bf16.
void moe(Tensors in, Tensors out) { check_close(out[0], mixture(in)[0], 3e-2); }

void moe_backward(Tensors in, Tensors out) {
  const auto forward = [&](Tensors v) { return mixture({v[0], v[1], v[2], v[3], in[5], v[4]}); };
  check_gradients(forward, {in[1], in[2], in[3], in[4], in[6]}, in[0], out, 3e-2);
}

void int4_matmul(Tensors in, Tensors out) {
  const Data &x = in[0], &packed = in[1];
  check_close(
      out[0],
      sums_of(x.shape[0], packed.shape[0], x.shape[1], [&](int64_t i, int64_t j, int64_t k) {
        return at(x, i, k) * (int4_at(packed, j, k) - 8) * at(in[2], k / 128, j);
      }));
}

void quantize_int4(Tensors in, Tensors out) {
  const Data& w = in[0];
  int wrong = 0;
  for (int64_t i = 0; i < w.shape[0]; ++i) {
    for (int64_t k = 0; k < w.shape[1]; ++k) {
      const double scale = at(out[1], k / 128, i);
      const double value = (int4_at(out[0], i, k) - at(out[2], k / 128, i)) * scale;
      // Fifteen steps span a group of normal numbers, which all lie within 5 of 0.
      wrong += std::abs(value - at(w, i, k)) <= 0.5001 * scale && scale < 0.6 ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

void quantize_fp8(Tensors in, Tensors out) {
  const auto [least, most] = std::ranges::minmax(in[0].values);
  const double scale = std::max(most, -least) / 448;
  check_close(out[1], {scale}, 0);
  CHECK(std::ranges::equal(out[0].values, in[0].values, [&](double found, double x) {
    return std::abs(found - x / scale) <= std::abs(x / scale) / 16 + 0x1p-10;
  }));
}

void dequantize_fp8(Tensors in, Tensors out) {
  Numbers x = in[0].values;
  const int64_t width = in[0].shape[1];
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] *= at(in[1], i / width, i % width / 128);
  check_close(out[0], x);
}

void quantize_nvfp4(Tensors in, Tensors out) {
  constexpr std::array sizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  int wrong = 0;
  for (int64_t i = 0; i < in[0].shape[0]; ++i) {
    for (int64_t k = 0; k < in[0].shape[1]; ++k) {
      const double x = at(in[0], i, k) / (at(out[1], i, k / 16) * out[2].values[0]);
      const int64_t code = whole(at(out[0], i, k / 2)) >> k % 2 * 4 & 15;
      const auto error = [&](double size) { return std::abs(std::abs(x) - size); };
      // A scale of e4m3 may be a sixteenth too small.
      const bool is_right =
          error(sizes[code & 7]) <= error(std::ranges::min(sizes, {}, error)) + 1e-5 &&
          (code >= 8) == (x < 0) && std::abs(x) < 6.4;
      wrong += is_right ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

void scaled_matmul(Tensors in, Tensors out) {
  const Data &a = in[0], &b = in[1];
  const auto term = [&](int64_t i, int64_t j, int64_t k) {
    return at(a, i, k) * at(b, k, j) * in[2].values[0] * in[3].values[0];
  };
  // Hopper's tensor cores keep about 14 bits of a sum of fp8 products.
  check_close(out[0], sums_of(a.shape[0], b.shape[1], a.shape[1], term), 2e-3);
}

void matmul_mx(Tensors in, Tensors out) {
  const auto scaled = [&](int operand, int64_t row, int64_t k) {
    return at(in[operand], row, k) * std::exp2(at(in[operand + 1], row, k / 32) - 127);
  };
  const auto term = [&](int64_t i, int64_t j, int64_t k) {
    return scaled(0, i, k) * scaled(2, j, k);
  };
  check_close(out[0], sums_of(in[0].shape[0], in[2].shape[0], in[0].shape[1], term), 2e-3);
}

/// The dense matrix that a 2:4 one stands for, by the documented format.
Data expanded(const Data& kept, const Data& positions) {
  Data dense{
      kept.dtype, {kept.shape[0], 2 * kept.shape[1]}, std::vector<double>(2 * kept.values.size())};
  for (int64_t i = 0; i < std::ssize(dense.values); i += 4) {
    const int64_t row = i / dense.shape[1], column = i % dense.shape[1];
    const int64_t word =
        column / 64 * 256 + row % 64 / 16 * 64 + row % 8 * 8 + column % 64 / 16 * 2 + row / 8 % 2;
    const int64_t places = whole(at(positions, row / 64, word)) >> column % 16;
    dense.values[i + (places & 3)] = kept.values[i / 2];
    dense.values[i + ((places >> 2 & 3) ^ 1)] = kept.values[i / 2 + 1];
  }
  return dense;
}

/// With `prune`. Of two equal magnitudes, the first stays.
void compress_sparse(Tensors in, Tensors out) {
  std::vector<double> pruned = in[0].values;
  for (size_t i = 0; i < pruned.size(); i += 4) {
    std::array places{i, i + 1, i + 2, i + 3};
    std::ranges::sort(places, {},
                      [&](size_t place) { return std::pair(-std::abs(pruned[place]), place); });
    pruned[places[2]] = pruned[places[3]] = 0;
  }
  CHECK((expanded(out[0], out[1]).values == pruned));
}

void sparse_matmul(Tensors in, Tensors out) {
  const Data a = expanded(in[0], in[1]), &b = in[2];
  check_close(out[0],
              sums_of(a.shape[0], b.shape[1], a.shape[1],
                      [&](int64_t i, int64_t j, int64_t k) { return at(a, i, k) * at(b, k, j); }));
}

void add_matmul(Tensors in, Tensors out) {
  std::vector<double> total =
      sums_of(in[0].shape[0], in[0].shape[1], in[1].shape[1],
              [&](int64_t i, int64_t j, int64_t k) { return at(in[1], i, k) * at(in[2], k, j); });
  for (size_t i = 0; i < total.size(); ++i) total[i] += in[0].values[i];
  check_close(out[0], total);
}

void rescale(Tensors in, Tensors out) {
  std::vector<double> scaled = in[0].values;
  for (double& value : scaled) value *= in[1].values[0];
  check_close(out[0], scaled);
}

}  // namespace

void check_on_host(const Trial& trial, Tensors outputs) {
  References checks{{"add_matmul", add_matmul},
                    {"compress_sparse", compress_sparse},
                    {"conv", conv<false>},
                    {"conv_backward", conv_backward<false>},
                    {"conv_transpose", conv<true>},
                    {"conv_transpose_backward", conv_backward<true>},
                    {"dequantize_fp8", dequantize_fp8},
                    {"grouped_int4_matmul", grouped_int4_matmul},
                    {"grouped_matmul", grouped_matmul},
                    {"grouped_matmul_backward", grouped_matmul_backward},
                    {"grouped_scaled_matmul", grouped_scaled_matmul},
                    {"int4_matmul", int4_matmul},
                    {"matmul_mx", matmul_mx},
                    {"moe", moe},
                    {"moe_backward", moe_backward},
                    {"quantize_fp8", quantize_fp8},
                    {"quantize_int4", quantize_int4},
                    {"quantize_nvfp4", quantize_nvfp4},
                    {"rescale", rescale},
                    {"route_experts", route_experts},
                    {"route_experts_backward", route_experts_backward},
                    {"scaled_matmul", scaled_matmul},
                    {"sparse_matmul", sparse_matmul}};
  checks.merge(attention_references());
  if (check_fused(trial, outputs)) return;
  INFO("add a reference for " << trial.kernel << " to references.cpp if it has none");
  REQUIRE(checks.contains(trial.kernel));
  checks.at(trial.kernel)(trial.inputs, outputs);
}

}  // namespace kiln::test
