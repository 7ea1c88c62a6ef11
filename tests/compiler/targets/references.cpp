#include "tests/compiler/targets/references.h"

#include <array>
#include <map>

#include "tests/kernels/attention_reference.h"
#include "tests/kernels/product_reference.h"

// Each takes the settings that its trial has, which are the kernel's defaults unless it says so.
namespace kiln::test {
namespace {

using Tensors = const std::vector<Data>&;

int64_t whole(double value) { return static_cast<int64_t>(value); }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void attention_backward(Tensors in, Tensors out) {
  const Data &q = in[1], &k = in[2];
  std::vector<HeadRows> heads;
  for (int64_t head = 0; head < q.shape[1]; ++head) {
    HeadRows& rows = heads.emplace_back(HeadRows{head});
    for (int64_t i = 0; i < q.shape[2]; ++i) rows.queries.push_back(head * q.shape[2] + i);
    for (int64_t i = 0; i < k.shape[2]; ++i) rows.keys.push_back(head * k.shape[2] + i);
  }
  const Truth truth = attend(heads, q, k, in[3], q.shape[3], {}, in.data());
  check_rows(out[0], truth.dq, q.dtype, 5);
  check_rows(out[1], truth.dk, q.dtype, 5);
  check_rows(out[2], truth.dv, q.dtype, 3);
}

/// One token for each sequence. A latent cache has one head, and holds the values too.
void decode(Tensors in, Tensors out) {
  const bool latent = in.size() == 4;
  const Data &q = in[0], &k = in[1], &table = in.rbegin()[1], &lengths = in.back();
  const int64_t key_heads = latent ? 1 : k.shape[1], page_size = k.shape.rbegin()[1];
  std::vector<HeadRows> heads;
  for (int64_t i = 0; i < q.shape[0] * q.shape[1]; ++i) {
    const int64_t sequence = i / q.shape[1], head = i % q.shape[1];
    HeadRows& rows = heads.emplace_back(HeadRows{head, {i}});
    for (int64_t j = 0; j < whole(lengths.values[sequence]); ++j) {
      const int64_t page = whole(at(table, sequence, j / page_size));
      rows.keys.push_back((page * key_heads + head * key_heads / q.shape[1]) * page_size +
                          j % page_size);
    }
  }
  check_rows(out[0], attend(heads, q, k, latent ? k : in[2], latent ? 512 : q.shape[3], {}).out,
             q.dtype);
}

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

void grouped_matmul(Tensors in, Tensors out) {
  const Data &a = in[0], &b = in[1];
  const std::vector<double>& ends = in[2].values;
  check_close(
      out[0], sums_of(a.shape[0], b.shape[2], a.shape[1], [&](int64_t i, int64_t j, int64_t k) {
        const int64_t group = std::ranges::upper_bound(ends, static_cast<double>(i)) - ends.begin();
        return at(a, i, k) * at(b, group * a.shape[1] + k, j);
      }));
}

void moe(Tensors in, Tensors out) {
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
  // The hidden units, and each expert's result, are rounded to bf16.
  check_close(out[0], sums_of(x.shape[0], width, choices * inner, term), 3e-2);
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

void check_on_host(const Trial& trial, const std::vector<Data>& outputs) {
  static const std::map<std::string, void (*)(Tensors, Tensors)> checks{
      {"add_matmul", add_matmul},
      {"attention_backward", attention_backward},
      {"attention_decode", decode},
      {"compress_sparse", compress_sparse},
      {"conv", conv<false>},
      {"conv_backward", conv_backward<false>},
      {"conv_transpose", conv<true>},
      {"conv_transpose_backward", conv_backward<true>},
      {"grouped_matmul", grouped_matmul},
      {"int4_matmul", int4_matmul},
      {"matmul_mx", matmul_mx},
      {"mla_decode", decode},
      {"moe", moe},
      {"quantize_fp8", quantize_fp8},
      {"quantize_int4", quantize_int4},
      {"rescale", rescale},
      {"scaled_matmul", scaled_matmul},
      {"sparse_matmul", sparse_matmul}};
  if (check_fused(trial, outputs)) return;
  INFO("add a reference for " << trial.kernel << " to references.cpp if it has none");
  REQUIRE(checks.contains(trial.kernel));
  checks.at(trial.kernel)(trial.inputs, outputs);
}

}  // namespace kiln::test
