#include "tests/kernels/product_reference.h"

namespace kiln::test {
namespace {

int64_t blocks_of(int64_t extent, int64_t side) {
  return side == 0 ? 1 : (extent + side - 1) / side;
}

/// The sides of the blocks that share a scale; 0 is a whole axis.
struct Sides {
  int64_t rows, columns;

  std::vector<int64_t> shape(int64_t m, int64_t n) const {
    return {blocks_of(m, rows), blocks_of(n, columns)};
  }
  int64_t index(int64_t i, int64_t j, int64_t n) const {
    return (rows == 0 ? 0 : i / rows) * blocks_of(n, columns) + (columns == 0 ? 0 : j / columns);
  }
};

struct Scaled {
  int64_t m, n, k;
  Sides a, b;
  std::string target = "sm_90a";
  int blockings = 0;
  Storage b_storage = Storage::transposed, scale_storage = Storage::dense;
  bool fast = false;
};

void check_scaled(const Scaled& c) {
  const Data a = integers(e4m3, {c.m, c.k}, -3, 3), b = integers(e4m3, {c.k, c.n}, -3, 3);
  const Data left = normal(f32, c.a.shape(c.m, c.k)), right = normal(f32, c.b.shape(c.k, c.n));
  Trial trial{"scaled_matmul",
              {a, b.stored(c.b_storage), left.stored(c.scale_storage), right},
              {{"fast_accumulation", c.fast}},
              Storage::dense,
              c.target};
  check_blockings(trial, c.blockings, sums_of(c.m, c.n, c.k, [&](int64_t i, int64_t j, int64_t k) {
                    return at(a, i, k) * at(b, k, j) * left.values[c.a.index(i, k, c.k)] *
                           right.values[c.b.index(k, j, c.n)];
                  }));
}

void check_int4(int64_t m, int64_t n, int64_t depth, int group, bool has_zeros, DType type = bf16,
                const std::string& target = "sm_90a") {
  const std::vector<int64_t> groups{blocks_of(depth, group), n};
  const Data x = normal(type, {m, depth}), scales = normal(type, groups);
  const Data packed = integers(i32, {n, blocks_of(depth, 32) * 4}, INT32_MIN, INT32_MAX);
  const Data zeros = integers(u8, groups, has_zeros ? 0 : 8, has_zeros ? 15 : 8);
  Trial trial{"int4_matmul", {x, packed, scales}, {{"group_size", group}}, Storage::dense, target};
  if (has_zeros) trial.named_inputs = {{"zeros", zeros}};
  check_against(trial, sums_of(m, n, depth, [&](int64_t i, int64_t j, int64_t k) {
                  return at(x, i, k) * (int4_at(packed, j, k) - at(zeros, k / group, j)) *
                         at(scales, k / group, j);
                }));
}

}  // namespace

TEST_CASE("scaled_matmul applies scales by tensor, by row and by block") {
  check_scaled({70, 90, 144, {0, 0}, {0, 0}});
  check_scaled({.m = 131, .n = 264, .k = 1168, .a = {1, 0}, .b = {0, 1}, .blockings = 8});
  check_scaled(
      {.m = 140, .n = 300, .k = 400, .a = {1, 0}, .b = {0, 1}, .blockings = 1, .fast = true});
  check_scaled({40, 140, 8000, {1, 128}, {128, 128}});
  check_scaled({.m = 260,
                .n = 264,
                .k = 400,
                .a = {1, 128},
                .b = {128, 128},
                .blockings = 2,
                .scale_storage = Storage::transposed});
  check_scaled({.m = 131, .n = 137, .k = 261, .a = {128, 128}, .b = {128, 1}, .blockings = 1});
  check_scaled(
      {.m = 33, .n = 144, .k = 144, .a = {1, 128}, .b = {128, 128}, .b_storage = Storage::dense});
  check_scaled({5, 9, 0, {0, 0}, {0, 1}});
  for (const char* target : {"sm_89", "sm_100a", "sm_120a"})
    check_scaled({70, 136, 144, {1, 128}, {128, 128}, target});
}

TEST_CASE("scaled_matmul refuses scales of another shape") {
  const Data a = normal(e4m3, {8, 256}), one = normal(f32, {});
  check_refused({"scaled_matmul", {a, normal(e4m3, {256, 8}), normal(f32, {8, 3}), one}},
                "each axis of a scale");
  check_refused({"scaled_matmul", {normal(bf16, {8, 8}), normal(bf16, {8, 8}), one, one}}, "e4m3");
}

TEST_CASE("quantize_fp8 maps each block's greatest magnitude to 448") {
  constexpr int64_t m = 131, n = 263;
  Data x = normal(bf16, {m, n}).with(-50, {7 * n + 200});
  std::fill_n(x.values.begin(), n, 0);
  for (const Sides sides : {Sides{0, 0}, {1, 0}, {1, 128}, {128, 128}}) {
    std::vector<double> scales(blocks_of(m, sides.rows) * blocks_of(n, sides.columns), 0x1p-126);
    for (int64_t i = 0; i < m * n; ++i) {
      double& scale = scales[sides.index(i / n, i % n, n)];
      scale = std::max(scale, std::abs(x.values[i]) / 448);
    }
    const Trial trial{
        "quantize_fp8", {x}, {{"block_rows", sides.rows}, {"block_columns", sides.columns}}};
    for_each_result(trial, [&](const std::vector<Data>& out) {
      REQUIRE(out[1].shape == sides.shape(m, n));
      check_close(out[1], scales, 0);
      int wrong = 0;
      for (int64_t i = 0; i < m * n; ++i) {
        const double exact = x.values[i] / scales[sides.index(i / n, i % n, n)];
        wrong += std::abs(out[0].values[i] - exact) <= std::abs(exact) / 16 + 0x1p-10 ? 0 : 1;
      }
      CHECK(wrong == 0);
    });
  }
  check_refused({"quantize_fp8", {x}, {{"block_rows", 2}}}, "must be 0 by 0");
}

TEST_CASE("int4_matmul unpacks, shifts and scales each group") {
  check_int4(16, 208, 640, 128, true);
  check_int4(3, 77, 333, 32, true, f16);
  check_int4(70, 136, 256, 64, false);
  check_int4(20, 64, 2304, 256, false);
  check_int4(7, 70, 4000, 128, true);
  check_int4(70, 72, 256, 256, false, bf16, "sm_120a");
  check_int4(5, 2100, 2100, 128, true);
  check_int4(2, 8, 0, 128, false);
  for (const char* target : {"sm_80", "sm_100a", "sm_120a"})
    check_int4(9, 80, 384, 128, true, bf16, target);
  check_refused(
      {"int4_matmul", {normal(bf16, {2, 128}), integers(i32, {4, 8}, 0, 9), normal(bf16, {1, 4})}},
      "4 words for each 32");
}

TEST_CASE("quantize_int4 is within half a step") {
  constexpr int64_t n = 70, depth = 203, group = 64;
  Data w = normal(bf16, {n, depth}, 0.5);
  std::fill_n(w.values.begin(), depth, 0);
  for_each_result(
      {"quantize_int4", {w}, {{"group_size", group}}}, [&](const std::vector<Data>& out) {
        int wrong = 0;
        for (int64_t i = 0; i < n; ++i) {
          for (int64_t k = 0; k < depth; ++k) {
            const double scale = at(out[1], k / group, i);
            const double value = (int4_at(out[0], i, k) - at(out[2], k / group, i)) * scale;
            wrong += std::abs(value - at(w, i, k)) <= 0.5001 * scale && scale < 0.6 ? 0 : 1;
          }
        }
        CHECK(wrong == 0);
      });
}

}  // namespace kiln::test
