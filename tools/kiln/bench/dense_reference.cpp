#include "tools/kiln/bench/dense_reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kiln::bench {
namespace {

bool is_set(const Problem& problem, std::string_view name) {
  const auto found = problem.numbers.find(name);
  return found != problem.numbers.end() && found->second != 0;
}

/// To 11 bits, with ties away from zero.
double as_tf32(double x) {
  int exponent = 0;
  const double fraction = std::frexp(x, &exponent);
  return std::ldexp(std::round(fraction * 2048), exponent - 11);
}

Expected dot(int64_t count, const std::function<double(int64_t)>& term) {
  Expected sum;
  for (int64_t k = 0; k < count; ++k) {
    const double value = term(k);
    sum.value += value;
    sum.magnitude += std::abs(value);
  }
  return sum;
}

/// The extent `back` axes before the last; 1 if there is no such axis.
int64_t extent(const Operand& x, size_t back) {
  return back < x.shape.size() ? x.shape.rbegin()[static_cast<int64_t>(back)] : 1;
}

Reference matmul(const Problem& problem) {
  return [&a = problem.tensors[0], &b = problem.tensors[1], rounds = is_set(problem, "tf32")](
             int, int64_t index) {
    const int64_t rows = extent(a, 1), depth = extent(a, 0),
                  columns = b.shape.size() > 1 ? extent(b, 0) : 1;
    int64_t in_a = index / columns % rows * depth, in_b = index % columns;
    int64_t batch = index / columns / rows, a_step = rows * depth, b_step = depth * columns;
    for (size_t back = 2; back < std::max(a.shape.size(), b.shape.size()); ++back) {
      in_a += batch % extent(a, back) * a_step;
      in_b += batch % extent(b, back) * b_step;
      a_step *= extent(a, back);
      b_step *= extent(b, back);
      batch /= std::max(extent(a, back), extent(b, back));
    }
    return dot(depth, [&](int64_t k) {
      const double x = a.at(in_a + k), y = b.at(in_b + k * columns);
      return rounds ? as_tf32(x) * as_tf32(y) : x * y;
    });
  };
}

/// A third tensor of one axis is the bias; any other is the residual.
Reference linear(const Problem& problem) {
  return [&problem](int, int64_t index) {
    const std::vector<Operand>& given = problem.tensors;
    const bool gated = is_set(problem, "swiglu"),
               biased = given.size() > 2 && given[2].shape.size() == 1;
    const int64_t depth = extent(given[0], 0), columns = given[1].shape[0] / (gated ? 2 : 1);
    const auto unit = [&](int64_t row) {
      return dot(depth + 1, [&](int64_t k) {
        if (k == depth) return biased ? given[2].at(row) : 0;
        return given[0].at(index / columns * depth + k) * given[1].at(row * depth + k);
      });
    };
    Expected y = unit(index % columns * (gated ? 2 : 1));
    const double v = y.value;
    if (is_set(problem, "relu")) y.value = std::max(v, 0.0);
    if (is_set(problem, "gelu"))
      y.value =
          v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v)));
    if (gated) {
      const Expected up = unit(index % columns * 2 + 1);
      y = {v / (1 + std::exp(-v)) * up.value,
           y.magnitude * std::abs(up.value) + up.magnitude * std::abs(v)};
    }
    if (given.size() > (biased ? 3 : 2))
      y = {y.value + given.back().at(index), y.magnitude + std::abs(given.back().at(index))};
    return y;
  };
}

}  // namespace

Reference dense_reference(const std::string& kernel, const Problem& problem) {
  if (problem.tensors.size() < 2) return {};
  if (kernel == "linear" && problem.numbers.contains("swiglu")) return linear(problem);
  if (problem.tensors.size() == 2 &&
      (kernel == "matmul" || kernel == "matmul_plain" || kernel == "gemv"))
    return matmul(problem);
  return {};
}

}  // namespace kiln::bench
