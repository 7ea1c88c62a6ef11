#include "tests/compiler/targets/trials.h"

#include <algorithm>

namespace kiln::test {

Data half(const std::vector<int64_t>& shape) { return normal(bf16, shape); }

bool needs_fp8(const Trial& trial) {
  return trial.kernel.ends_with("fp8") || std::ranges::count(trial.inputs, e4m3, &Data::dtype) > 0;
}

std::vector<Trial> library_trials() {
  const Data rows = half({5, 1500}), others = half({5, 1500}), weight = half({1500});
  const Data labels = integers(i64, {5}, 0, 1499), image = half({2, 16, 9, 11});
  const Data a = half({150, 200}), b = half({200, 136});
  const Data q = half({1, 2, 150, 64}), k = half({1, 2, 170, 64}), v = half({1, 2, 170, 64});
  const Data pages{i32, {2, 2}, {3, 0, 1, 2}}, lengths{i32, {2}, {100, 37}};
  const std::vector<Data> attended = results({"attention", {q, k, v}, {{"lse", true}}});
  const std::vector<Data> sparse = results({"compress_sparse", {a}, {{"prune", true}}});
  return {
      {"add", {rows, weight}},
      {"argmax", {rows}},
      {"attention", {q, k, v}, {{"causal", true}}},
      {"attention_backward", {half(q.shape), q, k, v, attended[0], attended[1]}},
      {"attention_decode",
       {half({2, 8, 1, 64}), half({4, 2, 64, 64}), half({4, 2, 64, 64}), pages, lengths}},
      {"attention_plain", {q, k, v}, {{"causal", true}}},
      {"avg_pool2d", {image}},
      {"cast", {rows}, {{"to", f16}}},
      {"compress_sparse", {a}, {{"prune", true}}},
      {"conv", {image, half({24, 16, 3, 3})}},
      {"conv_transpose", {image, half({16, 24, 3, 3})}},
      {"copy", {rows.stored(Storage::transposed)}},
      {"cross_entropy", {rows, labels}},
      {"cross_entropy_backward", {half({}), rows, labels}},
      {"cumsum", {rows}},
      {"dropout", {rows}, {{"seed", 1}}},
      {"embedding", {integers(i64, {9}, 0, 4), rows}},
      {"gelu", {rows}},
      {"gemv", {rows, weight}},
      {"group_norm", {image, half({16}), half({16})}, {{"groups", 4}}},
      {"grouped_matmul", {a, half({2, 200, 72}), {i32, {2}, {20, 150}}}},
      {"int4_matmul",
       {half({9, 256}), integers(i32, {80, 32}, INT32_MIN, INT32_MAX), half({2, 80})}},
      {"layer_norm", {rows, weight, half({1500})}},
      {"layer_norm_backward", {others, rows, weight}},
      {"linear", {a, half({136, 200})}, {{"gelu", true}}},
      {"matmul", {a, b}},
      {"matmul_mx",
       {normal(e4m3, {70, 160}), integers(u8, {70, 5}, 125, 129), normal(e4m3, {90, 160}),
        integers(u8, {90, 5}, 125, 129)}},
      {"matmul_plain", {a, b}},
      {"max", {rows}},
      {"max_pool2d", {image}},
      {"mla_decode", {half({2, 16, 1, 576}), half({4, 64, 576}), pages, lengths}},
      {"moe",
       {half({20, 64}), half({3, 64, 72}), half({3, 64, 72}), half({3, 72, 64}),
        integers(i32, {20, 2}, 0, 2), half({20, 2})}},
      {"quantize_fp8", {a}},
      {"quantize_int4", {a}},
      {"rms_norm", {rows, weight}},
      {"rms_norm_backward", {others, rows, weight}},
      {"rope", {q, normal(f32, {150, 32}), normal(f32, {150, 32})}},
      {"scaled_matmul",
       {normal(e4m3, {70, 160}), normal(e4m3, {160, 90}).stored(Storage::transposed),
        normal(f32, {}), normal(f32, {})}},
      {"softmax", {rows}},
      {"softmax_backward", {others, rows}},
      {"sparse_matmul", {sparse[0], sparse[1], b}},
      {"sum", {rows}},
      {"swiglu", {rows, others}},
      {"swiglu_backward", {half(rows.shape), rows, others}},
      {"top_k", {rows}, {{"k", 3}}},
      {"transpose", {a}},
  };
}

}  // namespace kiln::test
