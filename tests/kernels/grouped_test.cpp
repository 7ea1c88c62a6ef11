#include "kiln/tests/kernels/product_reference.h"

namespace kiln::test {
namespace {

void check_grouped(int64_t m, int64_t n, int64_t depth, const std::vector<double>& ends,
                   const std::string& target = "sm_90a", Storage storage = Storage::dense,
                   int blockings = 0) {
  const Data a = normal(bf16, {m, depth}).with(nan, {depth});
  const Data b = normal(bf16, {std::ssize(ends), depth, n});
  const auto expected = sums_of(m, n, depth, [&](int64_t i, int64_t j, int64_t k) {
    const auto end =
        std::ranges::find_if(ends, [&](double e) { return static_cast<double>(i) < e; });
    return end == ends.end() ? 0 : at(a, i, k) * at(b, (end - ends.begin()) * depth + k, j);
  });
  check_blockings({"grouped_matmul",
                   {a, b.stored(storage), {i32, {std::ssize(ends)}, ends}},
                   {},
                   Storage::dense,
                   target},
                  blockings, expected);
}

void check_moe(int64_t tokens, int64_t width, int64_t inner, const std::string& target = "sm_90a") {
  constexpr int64_t count = 5, choices = 3;
  const Data x = normal(f16, {tokens, width}), weights = normal(f32, {tokens, choices});
  const Data gate = normal(f16, {count, width, inner}, 0, 0.1),
             up = normal(f16, gate.shape, 0, 0.1);
  const Data down = normal(f16, {count, inner, width});
  // Expert 2 is never chosen, and -1 and 5 name none.
  Data experts = integers(i64, weights.shape, -1, count);
  std::ranges::replace(experts.values, 2, 0);
  std::vector<double> expected(tokens * width);
  for (int64_t slot = 0; slot < tokens * choices; ++slot) {
    const int64_t t = slot / choices, e = static_cast<int64_t>(experts.values[slot]);
    for (int64_t i = 0; e >= 0 && e < count && i < inner; ++i) {
      double g = 0, u = 0;
      for (int64_t h = 0; h < width; ++h) {
        g += at(x, t, h) * at(gate, e * width + h, i);
        u += at(x, t, h) * at(up, e * width + h, i);
      }
      for (int64_t h = 0; h < width; ++h)
        expected[t * width + h] +=
            weights.values[slot] * g / (1 + std::exp(-g)) * u * at(down, e * inner + i, h);
    }
  }
  check_against({"moe", {x, gate, up, down, experts, weights}, {}, Storage::dense, target},
                expected, 1e-2);
}

}  // namespace

TEST_CASE("grouped_matmul takes uneven and empty groups, and zeroes the rows after them") {
  check_grouped(420, 264, 136, {0, 1, 2, 2, 290, 355, 400}, "sm_90a", Storage::dense, 5);
  check_grouped(70, 37, 75, {33, 70}, "sm_90a", Storage::odd);
  check_grouped(9, 8, 8, {});
  for (const char* target : {"sm_80", "sm_100a", "sm_120a"})
    check_grouped(150, 72, 72, {5, 5, 150}, target);
}

TEST_CASE("grouped_matmul clamps ends that are out of order or range") {
  check_grouped(90, 16, 24, {-4, 50, 20, 1e9, 3});
  check_refused(
      {"grouped_matmul", {normal(bf16, {4, 8}), normal(bf16, {2, 8, 8}), integers(i32, {3}, 0, 4)}},
      "one element for each group");
}

TEST_CASE("moe routes, gates and combines") {
  check_moe(150, 136, 72);
  check_moe(7, 21, 13);
  check_moe(20, 72, 40, "sm_80");
}

}  // namespace kiln::test
