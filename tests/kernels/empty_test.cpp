#include "tests/kernels/harness.h"

namespace kiln::test {

TEST_CASE("a sum of no terms is written, as zeros") {
  const auto x = [](const std::vector<int64_t>& shape) { return normal(bf16, shape); };
  const auto none = [](DType type, const std::vector<int64_t>& shape) { return Data{type, shape}; };
  const Data one{f32, {}, {1}}, w = x({2, 16, 16}), length{i32, {1}, {0}};
  const Data q = x({1, 2, 5, 64}), no_keys = x({1, 2, 0, 64});
  const std::vector<Trial> trials = {
      {"attention_backward", {q, q, no_keys, no_keys, q, normal(f32, {1, 2, 5}, -inf, 1)}},
      {"attention_decode", {q, x({1, 2, 16, 64}), x({1, 2, 16, 64}), none(i32, {1, 0}), length}},
      {"attention_plain", {q, no_keys, no_keys}},
      {"gemv", {x({5, 0}), x({0})}},
      {"grouped_matmul", {x({9, 0}), x({1, 0, 16}), {i32, {1}, {4}}}},
      {"int4_matmul", {x({5, 0}), none(i32, {16, 0}), x({0, 16})}},
      {"matmul_mx", {none(e4m3, {5, 0}), none(u8, {5, 0}), none(e4m3, {16, 0}), none(u8, {16, 0})}},
      {"mla_decode", {x({1, 8, 1, 576}), x({1, 16, 576}), none(i32, {1, 0}), length}},
      {"moe", {x({5, 16}), w, w, w, none(i32, {5, 0}), x({5, 0})}},
      {"moe", {x({1, 16}), w, w, w, {i32, {1, 1}, {-1}}, x({1, 1})}},
      {"moe",
       {x({1, 16}), x({2, 16, 0}), x({2, 16, 0}), x({2, 0, 16}), {i32, {1, 1}, {1}}, x({1, 1})}},
      {"scaled_matmul", {none(e4m3, {5, 0}), none(e4m3, {0, 16}), one, one}},
      {"sparse_matmul", {x({5, 0}), none(i16, {1, 0}), x({0, 16})}},
  };
  for (const Trial& trial : trials) {
    for_each_result(trial, [](const std::vector<Data>& outputs) {
      REQUIRE(!outputs[0].values.empty());
      CHECK(outputs[0].values == std::vector(outputs[0].values.size(), 0.0));
    });
  }
}

TEST_CASE("an empty row still gets its scale") {
  for_each_result({"quantize_fp8", {normal(bf16, {2, 0})}, {{"block_rows", 1}}},
                  [](const std::vector<Data>& outputs) {
                    CHECK(outputs[1].values == std::vector(2, 0x1p-126));
                  });
}

}  // namespace kiln::test
