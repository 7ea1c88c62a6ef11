#include "tests/compiler/targets/trials.h"

#include <algorithm>

namespace kiln::test {

Data half(const std::vector<int64_t>& shape) { return normal(bf16, shape); }

bool needs_fp8(const Trial& trial) {
  return trial.kernel.find("fp8") != std::string::npos || trial.kernel.ends_with("nvfp4") ||
         std::ranges::count(trial.inputs, e4m3, &Data::dtype) > 0;
}

std::vector<Trial> library_trials() {
  const Data rows = half({5, 1500}), others = half({5, 1500}), weight = half({1500});
  const Data labels = integers(i64, {5}, 0, 1499), image = half({2, 16, 9, 11});
  const Data a = half({150, 200}), b = half({200, 136});
  const Data q = half({1, 2, 150, 64}), k = half({1, 2, 170, 64}), v = half({1, 2, 170, 64});
  const Data pages{i32, {2, 2}, {3, 0, 1, 2}}, lengths{i32, {2}, {100, 37}};
  const std::vector<Data> attended = results({"attention", {q, k, v}, {{"lse", true}}});
  const std::vector<Data> sparse = results({"compress_sparse", {a}, {{"prune", true}}});
  const Data one = half({}), angles = normal(f32, {150, 32}), tables = normal(f32, {3, 150, 32});
  const Data sequences = half({2, 3, 1500}), tokens = integers(i64, {2, 3}, 0, 1499);
  const Data streams = half({2, 4, 512}), step{f32, {}, {0x1p-7}}, one_half{f32, {}, {0.5}};
  const Data small = normal(f32, {}, 0, 0.02);
  const Trial coefficients{"mhc_coeffs",
                           {streams, half({2048, 24}), half({24}), small, small, small}};
  Trial of_coefficients{"mhc_coeffs_backward", coefficients.inputs};
  of_coefficients.inputs.insert(of_coefficients.inputs.begin(),
                                {normal(f32, {2, 4}), results(coefficients)[3]});
  const auto convolved = [&](int64_t channels, int64_t growth) {
    return std::vector{image.shape[0], channels, image.shape[2] + growth, image.shape[3] + growth};
  };
  std::vector<Trial> trials = {
      {"add", {rows, weight}},
      {"add_matmul", {normal(f32, {150, 136}), a, b}},
      {"group_norm_backward", {half(image.shape), image, half({16})}, {{"groups", 4}}},
      {"linear_activation_gradient", {half({150, 68}), a, half({136, 200})}, {{"swiglu", true}}},
      {"mrope", {q, tables, tables}, {{"temporal", 8}, {"height", 12}}},
      {"mrope_backward", {q, tables, tables}, {{"temporal", 8}, {"height", 12}}},
      {"rescale", {rows, one}},
      {"rope_backward", {q, angles, angles}},
      {"rope_fp8", {q, angles, angles, step}},
      {"rope_fp8_backward", {q, q, angles, angles, one_half}},
      coefficients,
      of_coefficients,
      {"sparsemax", {rows}},
      {"sparsemax_backward", {others, results({"sparsemax", {rows}})[0]}},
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
      {"conv_backward", {half(convolved(24, -2)), image, half({24, 16, 3, 3})}},
      {"conv_transpose", {image, half({16, 24, 3, 3})}},
      {"conv_transpose_backward", {half(convolved(24, 2)), image, half({16, 24, 3, 3})}},
      {"copy", {rows.stored(Storage::transposed)}},
      {"cumsum", {rows}},
      {"dropout", {rows}, {{"seed", 1}}},
      {"embedding", {integers(i64, {9}, 0, 4), rows}},
      {"gemv", {rows, weight}},
      {"group_norm", {image, half({16}), half({16})}, {{"groups", 4}}},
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
      {"quantize_fp8", {a}},
      {"quantize_int4", {a}},
      {"rope", {q, normal(f32, {150, 32}), normal(f32, {150, 32})}},
      {"scaled_matmul",
       {normal(e4m3, {70, 160}), normal(e4m3, {160, 90}).stored(Storage::transposed),
        normal(f32, {}), normal(f32, {})}},
      {"softmax", {rows}},
      {"softmax_backward", {others, rows}},
      {"sparse_matmul", {sparse[0], sparse[1], b}},
      {"sum", {rows}},
      {"top_k", {rows}, {{"k", 3}}},
      {"transpose", {a}},
  };
  const Data keys = normal(bf16, {1, 70, 1, 32}, 0, 0.2), values = half({1, 70, 2, 24});
  const Data decays = normal(f32, {1, 70, 2}, -0.1, 0.02),
             gates = normal(f32, {1, 70, 2}, 0.5, 0.1);
  const Data key = normal(bf16, {3, 1, 32}, 0, 0.2), value = half({3, 2, 24}),
             gate = normal(f32, {3, 2}, 0.5, 0.1);
  const Data rates = normal(f32, {2}, -0.2, 0.02), signal = half({2, 70, 40}), taps = half({40, 4});
  trials.insert(
      trials.end(),
      {{"causal_conv1d_step", {half({2, 40}), taps, half({2, 40, 3})}},
       {"gated_delta_rule_step",
        {half(key.shape), key, value, normal(f32, {3, 2}, -0.1, 0.02), gate,
         normal(f32, {3, 2, 32, 24})}},
       {"sample", {normal(f32, {5, 1500}).with(60, {7, 1500, 4499, 4600, 7000})}, {{"seed", 1}}},
       {"ssd_step", {value, gate, rates, key, half(key.shape), normal(f32, {3, 2, 24, 32})}}});
  const Data cache = half({4, 2, 64, 64}), starts{i32, {3}, {0, 19, 20}}, ends{i32, {2}, {20, 150}};
  const Data logits = normal(f32, {9, 11}), near = half(q.shape);
  const std::vector<Data> nearby =
      results({"neighborhood_attention", {q, near, q}, {{"width", 15}}});
  trials.insert(
      trials.end(),
      {{"append_to_cache",
        {half({20, 4, 64}), half({20, 2, 64}), half({20, 2, 64}), cache, half(cache.shape), pages,
         lengths, starts}},
       {"attention_paged", {half({20, 4, 64}), cache, half(cache.shape), pages, lengths, starts}},
       {"dequantize_fp8",
        {normal(e4m3, {70, 160}), normal(f32, {70, 2})},
        {{"block_rows", 1}, {"block_columns", 128}}},
       {"grouped_int4_matmul",
        {half({30, 256}),
         integers(i32, {2, 80, 32}, INT32_MIN, INT32_MAX),
         half({2, 2, 80}),
         {i32, {2}, {9, 30}}}},
       {"grouped_scaled_matmul",
        {normal(e4m3, {150, 160}), normal(e4m3, {2, 160, 90}).stored(Storage::transposed),
         normal(f32, {150, 2}), normal(f32, {2, 2, 1}), ends}},
       {"mla_prefill", {q, half({1, 2, 150, 32}), k, half({1, 1, 170, 32}), v}},
       {"neighborhood_attention", {q, near, q}, {{"width", 15}}},
       {"neighborhood_attention_backward",
        {half(q.shape), q, near, q, nearby[0], nearby[1]},
        {{"width", 15}}},
       {"quantize_nvfp4", {a}},
       {"route_experts", {logits}},
       {"route_experts_backward",
        {normal(f32, {9, 2}), results({"route_experts", {logits}})[1], logits}},
       {"sparse_mla", {half({2, 16, 576}), half({90, 576}), integers(i32, {2, 70}, -1, 89)}},
       {"sparse_mla_indexer", {half({3, 8, 64}), half({150, 64}), half({3, 8})}, {{"top_k", 5}}}});
  // These backward kernels take a gradient, and then their forward kernels' arguments.
  const std::pair<Trial, Data> fused[] = {
      {{"add_rms_norm", {rows, others, weight}}, others},
      {{"causal_conv1d", {signal, taps}}, half(signal.shape)},
      {{"gated_delta_rule", {half(keys.shape), keys, values, decays, gates}}, half(values.shape)},
      {{"ssd", {values, gates, rates, keys, half(keys.shape)}}, half(values.shape)},
      {{"cross_entropy", {rows, labels}}, one},
      {{"cross_entropy_lse", {rows, labels}}, normal(f32, {5})},
      {{"dyt", {rows, one, weight}}, others},
      {{"gated_rms_norm", {rows, others, weight}}, others},
      {{"geglu", {rows, others}}, others},
      {{"gelu", {rows}}, others},
      {{"glu", {rows, others}}, others},
      {{"grouped_matmul", {a, half({2, 200, 72}), ends}}, half({150, 72})},
      {{"grpo_loss", {sequences, tokens, half({2})}, {{"beta", 0}}}, half({2, 3})},
      {{"jsd", {rows, others}}, one},
      {{"kl_div", {rows, others}}, one},
      {{"mhc_post_res", {streams, half({2, 512}), half({2, 4}), half({2, 4, 4})}},
       half(streams.shape)},
      {{"mhc_pre", {streams, half({2, 4})}}, half({2, 512})},
      {{"modulated_rms_norm", {sequences, half({2, 1, 1500})}}, half(sequences.shape)},
      {{"moe",
        {half({20, 64}), half({3, 64, 72}), half({3, 64, 72}), half({3, 72, 64}),
         integers(i32, {20, 2}, 0, 2), half({20, 2})}},
       half({20, 64})},
      {{"poly_norm", {rows, half({3}), one}}, others},
      {{"relu", {rows}}, others},
      {{"rms_norm", {rows, weight}}, others},
      {{"sinkhorn", {normal(f32, {11, 4, 4})}}, normal(f32, {11, 4, 4})},
      {{"squared_relu", {rows}}, others},
      {{"swiglu", {rows, others}}, others},
      {{"tvd", {rows, others}}, one}};
  for (auto [trial, grad] : fused) {
    trials.push_back(trial);
    trial.kernel += "_backward";
    trial.inputs.insert(trial.inputs.begin(), grad);
    trials.push_back(trial);
  }
  return trials;
}

}  // namespace kiln::test
