#include "tools/kiln/bench/attention.h"

#include <algorithm>
#include <cmath>

namespace kiln::bench {
namespace {

double number(const Problem& problem, std::string_view name) {
  const auto found = problem.numbers.find(name);
  return found == problem.numbers.end() ? 0 : found->second;
}

/// The softmax of one query. Neighbouring elements of the output share it.
struct Row {
  Row() = default;
  Row(const Problem& problem, int64_t row) : index(row) {
    const Operand &q = problem.tensors[0], &k = problem.tensors[1];
    const int64_t queries = q.shape[2], keys = k.shape[2], size = q.shape[3];
    const int64_t own = row % queries + (number(problem, "align_end") != 0 ? keys - queries : 0);
    const double cap = number(problem, "softcap");
    const double scale = problem.numbers.contains("scale")
                             ? number(problem, "scale")
                             : 1 / std::sqrt(static_cast<double>(size));
    const auto window = static_cast<int64_t>(number(problem, "window"));
    const int64_t begin = window > 0 ? std::max<int64_t>(own - window + 1, 0) : 0;
    const int64_t end = number(problem, "causal") != 0 ? own + 1 : window > 0 ? own + window : keys;
    first_key = row / queries / (q.shape[1] / k.shape[1]) * keys + begin;
    std::vector<double> query(size);
    for (int64_t i = 0; i < size; ++i) query[i] = q.at(row * size + i) * scale;
    for (int64_t j = 0; j < std::min(end, keys) - begin; ++j) {
      double score = 0;
      for (int64_t i = 0; i < size; ++i) score += query[i] * k.at((first_key + j) * size + i);
      weights.push_back(cap > 0 ? cap * std::tanh(score / cap) : score);
    }
    const double top = weights.empty() ? 0 : std::ranges::max(weights);
    double total = 0;
    for (const double score : weights) total += std::exp(score - top);
    log_sum = top + std::log(total);
    for (double& weight : weights) weight = std::exp(weight - log_sum);
  }

  int64_t index = -1, first_key = 0;
  std::vector<double> weights;
  double log_sum = 0;
};

}  // namespace

Reference attention(const Problem& problem) {
  return [&problem, row = Row()](int output, int64_t index) mutable -> Expected {
    const Operand& v = problem.tensors[2];
    const int64_t width = output == 0 ? v.shape[3] : 1;
    if (row.index != index / width) row = Row(problem, index / width);
    // Weights are rounded to the type of the inputs, which counts for more than the sums do.
    const double coarseness = std::max(epsilon_of(v.dtype) / epsilon_of(f32) / 4, 16.0);
    if (output == 1) return {row.log_sum, v.dtype == e4m3 ? coarseness : 16};
    double sum = 0, squares = 0;
    for (int64_t j = 0; j < std::ssize(row.weights); ++j) {
      const double term = row.weights[j] * v.at((row.first_key + j) * width + index % width);
      sum += term;
      squares += term * term;
    }
    return {sum, coarseness * std::sqrt(squares)};
  };
}

}  // namespace kiln::bench
