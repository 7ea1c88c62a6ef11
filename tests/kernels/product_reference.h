#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "kernels/library.h"
#include "tests/kernels/harness.h"

namespace kiln::test {

/// The [m,n] sums over k of `term(i, j, k)`.
template <class Term>
std::vector<double> sums_of(int64_t m, int64_t n, int64_t depth, Term term) {
  std::vector<double> sums(m * n);
  for (int64_t i = 0; i < m; ++i)
    for (int64_t j = 0; j < n; ++j)
      for (int64_t k = 0; k < depth; ++k) sums[i * n + j] += term(i, j, k);
  return sums;
}

inline double at(const Data& matrix, int64_t row, int64_t column) {
  return matrix.values[row * matrix.shape.back() + column];
}

/// The number at (row, k) of a packed weight, from the documented order.
inline int int4_at(const Data& packed, int64_t row, int64_t k) {
  const auto word = static_cast<int64_t>(at(packed, row, k / 32 * 4 + k % 8 / 2));
  return static_cast<int>(word >> 4 * (k % 32 / 8 + 4 * (k % 2)) & 15);
}

/// Each element is within a rounding of its own size, and `noise` times the typical size. NaN must
/// match NaN.
inline void check_close(const Data& result, const std::vector<double>& expected,
                        double noise = 1e-5) {
  REQUIRE(result.values.size() == expected.size());
  double squares = 0;
  for (const double value : expected) squares += std::isnan(value) ? 0 : value * value;
  const double typical = std::sqrt(squares / std::max<double>(1, std::ssize(expected)));
  const double rounding = result.dtype == e4m3   ? 0x1p-4
                          : result.dtype == bf16 ? 0x1p-8
                          : result.dtype == f16  ? 0x1p-11
                                                 : 0x1p-23;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double got = result.values[i], wanted = expected[i];
    if (std::isnan(wanted)
            ? !std::isnan(got)
            : !(std::abs(got - wanted) <= rounding * std::abs(wanted) + noise * typical))
      FAIL("element " << i << " is " << got << ", not " << wanted);
  }
}

inline void check_against(const Trial& trial, const std::vector<double>& expected,
                          double noise = 1e-5) {
  INFO(trial.kernel << " for " << trial.target << ", from " << trial.inputs[0].values.size()
                    << " elements");
  for_each_result(trial,
                  [&](const std::vector<Data>& out) { check_close(out[0], expected, noise); });
}

/// In each of the first `count` candidates of the tunable "blocking"; with none, untuned.
inline void check_blockings(Trial trial, int count, const std::vector<double>& expected) {
  // Other targets have only two for sure.
  if (std::getenv("KILN_TEST_TARGET") != nullptr) count = std::min(count, 2);
  if (count == 0) check_against(trial, expected);
  for (int blocking = 0; blocking < count; ++blocking) {
    INFO("blocking " << blocking);
    const Kernel chosen = library_kernel(trial.kernel).with({{"blocking", blocking}});
    trial.own = &chosen;
    check_against(trial, expected);
  }
}

}  // namespace kiln::test
