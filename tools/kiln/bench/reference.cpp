#include "kiln/tools/kiln/bench/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kiln::bench {
namespace {

int64_t product(const std::vector<int64_t>& shape, size_t from = 0) {
  return std::accumulate(shape.begin() + from, shape.end(), int64_t{1}, std::multiplies());
}

/// The lines of a tensor along one axis.
struct Lines {
  Lines(const Operand& tensor, double axis_number) {
    if (tensor.shape.empty()) return;
    const auto axis =
        static_cast<size_t>(axis_number < 0 ? axis_number + tensor.shape.size() : axis_number);
    length = tensor.shape.at(axis);
    stride = product(tensor.shape, axis + 1);
  }

  int64_t line_of(int64_t index) const {
    return index / (length * stride) * stride + index % stride;
  }
  int64_t place_of(int64_t index) const { return index / stride % length; }
  int64_t index_of(int64_t line, int64_t place) const {
    return (line / stride * length + place) * stride + line % stride;
  }

  int64_t length = 1, stride = 1;
};

Lines lines_of(const Problem& problem) {
  const auto axis = problem.numbers.find("axis");
  return {problem.tensors[0], axis == problem.numbers.end() ? -1 : axis->second};
}

/// `compute`, called once for each key.
template <class Compute>
auto memoized(Compute compute) {
  return [compute,
          known = std::map<int64_t, decltype(compute(0))>()](int64_t key) mutable -> const auto& {
    const auto found = known.find(key);
    return found != known.end() ? found->second : known[key] = compute(key);
  };
}

/// `operation` of the tensors' elements, broadcast as in NumPy.
Reference elementwise(const Problem& problem, Expected (*operation)(const std::vector<double>&)) {
  std::vector<int64_t> reversed_shape;
  for (const Operand& tensor : problem.tensors) {
    reversed_shape.resize(std::max(reversed_shape.size(), tensor.shape.size()), 1);
    for (size_t i = 0; i < tensor.shape.size(); ++i)
      if (tensor.shape.rbegin()[i] != 1) reversed_shape[i] = tensor.shape.rbegin()[i];
  }
  return [&problem, operation, reversed_shape](int, int64_t index) {
    std::vector<double> operands;
    for (const Operand& tensor : problem.tensors) {
      int64_t rest = index, own = 0, stride = 1;
      for (size_t i = 0; i < tensor.shape.size(); rest /= reversed_shape[i++]) {
        own += rest % reversed_shape[i] % tensor.shape.rbegin()[i] * stride;
        stride *= tensor.shape.rbegin()[i];
      }
      operands.push_back(tensor.at(own));
    }
    return operation(operands);
  };
}

Reference matmul(const Problem& problem) {
  const Operand &a = problem.tensors[0], &b = problem.tensors[1];
  if (a.shape.size() != 2 || b.shape.size() != 2) return {};
  return [&a, &b, depth = a.shape[1], columns = b.shape[1]](int, int64_t index) {
    Expected sum;
    for (int64_t k = 0; k < depth; ++k) {
      const double term = a.at(index / columns * depth + k) * b.at(k * columns + index % columns);
      sum.value += term;
      sum.magnitude += std::abs(term);
    }
    return sum;
  };
}

double log_sum_exp(const Operand& x, const Lines& lines, int64_t line) {
  double top = -INFINITY, sum = 0;
  for (int64_t i = 0; i < lines.length; ++i) top = std::max(top, x.at(lines.index_of(line, i)));
  for (int64_t i = 0; i < lines.length; ++i) sum += std::exp(x.at(lines.index_of(line, i)) - top);
  return top + std::log(sum);
}

Reference softmax(const Problem& problem) {
  const Operand& x = problem.tensors[0];
  const Lines lines = lines_of(problem);
  auto normalizer = memoized([&x, lines](int64_t line) { return log_sum_exp(x, lines, line); });
  return [&x, lines, normalizer](int, int64_t index) mutable {
    const double y = std::exp(x.at(index) - normalizer(lines.line_of(index)));
    return Expected{y, 4 * y};
  };
}

struct Entry {
  std::string_view kernel;
  size_t tensors;
  Reference (*make)(const Problem&);
};

using Values = const std::vector<double>&;
constexpr Entry entries[] = {
    {"copy", 1,
     [](const Problem& p) { return elementwise(p, [](Values x) { return Expected{x[0]}; }); }},
    {"add", 2,
     [](const Problem& p) {
       return elementwise(p, [](Values x) { return Expected{x[0] + x[1]}; });
     }},
    {"matmul", 2, matmul},
    {"matmul_plain", 2, matmul},
    {"softmax", 1, softmax},
};

}  // namespace

double epsilon_of(DType dtype) {
  switch (dtype) {
    case e5m2: return 0x1p-2;
    case e4m3: return 0x1p-3;
    case bf16: return 0x1p-7;
    case f16:
    case tf32: return 0x1p-10;
    case f32: return 0x1p-23;
    case f64: return 0x1p-52;
    default: return 0;
  }
}

bool Expected::admits(double actual, DType dtype) const {
  if (!is_float(dtype)) return actual == value;
  alignas(8) char element[8];
  encode(dtype, value, element);
  const double rounded = decode(dtype, element);
  if (actual == rounded || (std::isnan(actual) && std::isnan(value))) return true;
  if (!std::isfinite(value)) return false;
  const double smallest_step = dtype == e4m3   ? 0x1p-9
                               : dtype == e5m2 ? 0x1p-16
                               : dtype == f16  ? 0x1p-24
                                               : 0x1p-126;
  const double summing = 8 * epsilon_of(dtype == f64 ? f64 : f32) * magnitude;
  return std::abs(actual - value) <= epsilon_of(dtype) * std::abs(value) + summing + smallest_step;
}

Reference reference_for(const std::string& kernel, const Problem& problem) {
  for (const Entry& entry : entries)
    if (entry.kernel == kernel && entry.tensors == problem.tensors.size())
      return entry.make(problem);
  return {};
}

}  // namespace kiln::bench
