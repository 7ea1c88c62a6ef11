#include "tests/kernels/product_reference.h"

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
  // Expert 2 is never chosen, and -1 is no expert.
  Data experts = integers(i64, weights.shape, -1, count - 1);
  std::ranges::replace(experts.values, 2, 0);
  std::vector<double> expected(tokens * width);
  for (int64_t slot = 0; slot < tokens * choices; ++slot) {
    const int64_t t = slot / choices, e = static_cast<int64_t>(experts.values[slot]);
    for (int64_t i = 0; e >= 0 && i < inner; ++i) {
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

TEST_CASE("grouped_matmul stops at an end that is out of order or range") {
  const Data a = normal(bf16, {90, 24}), b = normal(bf16, {3, 24, 16});
  const auto refused = [&](const std::vector<double>& ends, const char* cause) {
    check_refused({"grouped_matmul", {a, b, {i64, {3}, ends}}}, cause);
  };
  refused({-4, 50, 90}, "ends[0] is -4, but must be from 0 to 90");
  refused({50, 20, 90}, "ends[1] is 20, but must be from 50 to 90");
  refused({5, 0x1p32 + 6, 90}, "ends[1] is 4294967302");
  check_refused(
      {"grouped_matmul", {normal(bf16, {4, 8}), normal(bf16, {2, 8, 8}), integers(i32, {3}, 0, 4)}},
      "one element for each group");
}

TEST_CASE("moe routes, gates and combines") {
  check_moe(150, 136, 72);
  check_moe(7, 21, 13);
  check_moe(20, 72, 40, "sm_80");
}

TEST_CASE("moe stops at a choice that is neither an expert nor -1") {
  const Data x = normal(f16, {7, 8}), w = normal(f16, {5, 8, 8}), weights = normal(f32, {7, 3});
  for (const int expert : {5, -2})
    check_refused({"moe", {x, w, w, w, integers(i32, {7, 3}, 0, 4).with(expert, {19}), weights}},
                  "experts[6][1] is " + std::to_string(expert) + ", but there are 5");
}

}  // namespace kiln::test
