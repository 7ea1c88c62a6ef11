// The library's persistent products for tensor memory.
#include <algorithm>

#include "kernels/library.h"
#include "runtime/plan.h"
#include "tests/kernels/harness.h"

namespace kiln::test {
namespace {

/// Small whole numbers, whose products add up exactly.
Data small(DType type, const std::vector<int64_t>& shape) { return integers(type, shape, -2, 2); }

bool has_paired_variant(const std::string& kernel) {
  return std::ranges::any_of(library_kernel(kernel).known_variants(), [](const auto& variant) {
    return variant->ptx.find("tcgen05.mma.cta_group::2") != std::string::npos &&
           variant->ptx.find("clusterlaunchcontrol.try_cancel") != std::string::npos;
  });
}

void check_on(const char* target, Trial trial) {
  trial.target = target;
  check(trial);
}

TEST_CASE("pairs of blocks take over each other's tiles of a dense product") {
  // More tiles than the simulated card has pairs, and more steps than stages.
  check_on("sm_100a", {"matmul", {small(f16, {5, 300, 456}), small(f16, {456, 264})}});
  CHECK(has_paired_variant("matmul"));
  check_on("sm_103a",
           {"matmul", {small(bf16, {129, 77}).stored(Storage::odd), small(bf16, {77, 3})}});
  check_on("sm_100a", {"matmul", {small(bf16, {200, 0}), small(bf16, {0, 72})}});
}

TEST_CASE("paired products take either order of each operand, and each type") {
  const auto flipped = [](const Data& data) { return data.stored(Storage::transposed); };
  check_on("sm_100a",
           {"matmul", {flipped(small(bf16, {136, 72})), flipped(small(bf16, {72, 200}))}});
  check_on("sm_100a", {"matmul", {small(f32, {136, 72}), small(f32, {72, 200})}, {{"tf32", true}}});
  check_on("sm_100a", {"matmul", {small(i8, {136, 144}), small(i8, {144, 208})}});
}

TEST_CASE("paired products run linear's epilogues") {
  check_on("sm_100a",
           {"linear", {normal(bf16, {2, 90, 72}), normal(bf16, {272, 72})}, {{"swiglu", true}}});
  CHECK(has_paired_variant("linear"));
}

TEST_CASE("pairs of blocks multiply groups that are empty or ragged") {
  constexpr int m = 900, k = 136, n = 264;
  const std::vector<double> ends{0, 257, 260, 260, 772, 800};
  const Data a = small(f16, {m, k}), b = small(f16, {6, k, n});
  const Data c =
      results({"grouped_matmul", {a, b, {i32, {6}, ends}}, {}, Storage::dense, "sm_100a"})[0];
  int wrong = 0;
  for (int i = 0; i < m * n; ++i) {
    const int row = i / n;
    const int64_t group =
        std::ranges::find_if(ends, [&](double end) { return row < end; }) - ends.begin();
    double sum = 0;
    for (int j = 0; j < k && group < std::ssize(ends); ++j)
      sum += a.values[row * k + j] * b.values[(group * k + j) * n + i % n];
    wrong += c.values[i] != sum;
  }
  CHECK(wrong == 0);
  CHECK(has_paired_variant("grouped_matmul"));
}

}  // namespace
}  // namespace kiln::test
