#pragma once

#include <functional>

#include "tests/kernels/harness.h"

// Attention in double precision, straight from its definition.
namespace kiln::test {

/// Where the rows of one head of one sequence are: their numbers in q, and in k and v.
struct HeadRows {
  int64_t head = 0;
  std::vector<int64_t> queries, keys;
};

struct Rules {
  bool causal = false, align_end = false;
  std::optional<double> scale, softcap;
  std::optional<int64_t> window;
  std::optional<Data> alibi, sinks;
  std::function<double(double score, int64_t query, int64_t key)> score;
  std::optional<int64_t> reach_left, reach_right;
};

struct Truth {
  Data out, lse, dq, dk, dv;  ///< The gradients are those of the sum of `grad` times `out`.
};

/// `v` may have more columns than the `value_size` that count.
Truth attend(const std::vector<HeadRows>& heads, const Data& q, const Data& k, const Data& v,
             int64_t value_size, const Rules& rules, const Data* grad = nullptr);

/// A trial with those of the rules that the library's kernels take as parameters.
Trial trial_with(Trial trial, const Rules& rules);

/// Each row may be off by `units` times the rounding error of `precision`, relative to its own
/// length and the typical one. Infinities must match.
void check_rows(const Data& actual, const Data& expected, DType precision, double units = 2);

}  // namespace kiln::test
