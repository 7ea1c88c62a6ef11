#include "tests/kernels/attention_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tools/kiln/bench/reference.h"

namespace kiln::test {
namespace {

double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void add_scaled(double* to, const double* from, double factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

Data zeros_like(const Data& x) { return {x.dtype, x.shape, std::vector(x.values.size(), 0.0)}; }

}  // namespace

Truth attend(const std::vector<HeadRows>& heads, const Data& q, const Data& k, const Data& v,
             int64_t value_size, const Rules& rules, const Data* grad) {
  const int64_t size = q.shape.back(), rows = std::ssize(q.values) / size, pitch = v.shape.back();
  const double scale = rules.scale.value_or(1 / std::sqrt(static_cast<double>(size)));
  Truth truth{{q.dtype, q.shape, std::vector(rows * value_size, 0.0)},
              {f32, {q.shape.begin(), q.shape.end() - 1}, std::vector(rows, -inf)},
              zeros_like(q),
              zeros_like(k),
              zeros_like(v)};
  truth.out.shape.back() = value_size;
  struct Seen {
    int64_t row;
    double score, slope;
  };
  for (const auto& [head, queries, keys] : heads) {
    for (int64_t i = 0; i < std::ssize(queries); ++i) {
      const int64_t own = rules.align_end ? i + std::ssize(keys) - std::ssize(queries) : i;
      const double* query = &q.values[queries[i] * size];
      std::vector<Seen> seen;
      const double sink = rules.sinks ? rules.sinks->values[head] : -inf;
      double top = std::max(sink, std::numeric_limits<double>::lowest());
      for (int64_t j = 0; j < std::ssize(keys); ++j) {
        const int64_t distance = std::abs(own - j);
        if ((rules.causal && j > own) || (rules.window && distance >= *rules.window)) continue;
        if (own - j > rules.reach_left.value_or(distance) ||
            j - own > rules.reach_right.value_or(distance))
          continue;
        double score = scale * dot(query, &k.values[keys[j] * size], size);
        const double bent = rules.softcap ? std::tanh(score / *rules.softcap) : 0;
        if (rules.softcap) score = *rules.softcap * bent;
        if (rules.alibi) score -= rules.alibi->values[head] * static_cast<double>(distance);
        if (rules.score) score = rules.score(score, own, j);
        top = std::max(top, score);
        if (score > -inf) seen.push_back({keys[j], score, scale * (1 - bent * bent)});
      }
      double total = std::exp(sink - top);
      for (Seen& key : seen) total += std::exp(key.score -= top);
      double* out = &truth.out.values[queries[i] * value_size];
      truth.lse.values[queries[i]] = top + std::log(total);
      for (const Seen& key : seen)
        add_scaled(out, &v.values[key.row * pitch], std::exp(key.score) / total, value_size);
      if (grad == nullptr) continue;
      const double* given = &grad->values[queries[i] * value_size];
      const double mean = dot(given, out, value_size);
      for (const auto& [row, score, slope] : seen) {
        const double weight = std::exp(score) / total;
        const double change =
            weight * slope * (dot(given, &v.values[row * pitch], value_size) - mean);
        add_scaled(&truth.dv.values[row * pitch], given, weight, value_size);
        add_scaled(&truth.dk.values[row * size], query, change, size);
        add_scaled(&truth.dq.values[queries[i] * size], &k.values[row * size], change, size);
      }
    }
  }
  return truth;
}

Trial trial_with(Trial trial, const Rules& rules) {
  if (rules.scale) trial.settings.push_back({"scale", *rules.scale});
  if (rules.softcap) trial.settings.push_back({"softcap", *rules.softcap});
  if (rules.window) trial.settings.push_back({"window", *rules.window});
  if (rules.reach_left) trial.settings.push_back({"reach_left", *rules.reach_left});
  if (rules.reach_right) trial.settings.push_back({"reach_right", *rules.reach_right});
  if (rules.causal) trial.settings.push_back({"causal", true});
  if (rules.align_end) trial.settings.push_back({"align_end", true});
  if (rules.alibi) trial.named_inputs.emplace_back("alibi", *rules.alibi);
  if (rules.sinks) trial.named_inputs.emplace_back("sinks", *rules.sinks);
  return trial;
}

void check_rows(const Data& actual, const Data& expected, DType precision, double units) {
  REQUIRE(actual.shape == expected.shape);
  if (expected.values.empty()) return;
  const int64_t width = expected.shape.back(), rows = std::ssize(expected.values) / width;
  std::vector<double> errors(rows), lengths(rows);
  for (int64_t i = 0; i < rows * width; ++i) {
    const double ours = actual.values[i], wanted = expected.values[i];
    if (ours != wanted) errors[i / width] += (ours - wanted) * (ours - wanted);
    if (std::isfinite(wanted)) lengths[i / width] += wanted * wanted;
  }
  const double typical = std::reduce(lengths.begin(), lengths.end()) / static_cast<double>(rows);
  // In f32, the error of the scores counts for more than that of rounding the result.
  const double unit = std::max(bench::epsilon_of(precision) / 2, 2e-6);
  for (int64_t row = 0; row < rows; ++row) {
    const double allowed = units * unit * std::sqrt(lengths[row] + typical / 4) + 2e-5;
    if (std::sqrt(errors[row]) <= allowed) continue;
    FAIL_CHECK("row " << row << " is off by " << std::sqrt(errors[row]) << ", more than " << allowed
                      << "; it starts with " << actual.values[row * width] << " for "
                      << expected.values[row * width]);
    return;
  }
}

}  // namespace kiln::test
