// Runs every library kernel on every target.

#include <cmath>
#include <map>

#include "kiln/compiler/targets/target.h"
#include "kiln/kernels/library.h"
#include "kiln/runtime/plan.h"
#include "kiln/tests/kernels/harness.h"
#include "kiln/tools/kiln/bench/reference.h"

namespace kiln::test {
namespace {

Data half(const std::vector<int64_t>& shape) { return normal(bf16, shape); }

/// Ragged in every extent that the kernel's fastest path allows to be.
std::vector<Trial> trials() {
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
      {"cast", {rows}, {{"to", e4m3}}},
      {"compress_sparse", {a}, {{"prune", true}}},
      {"conv", {image, half({24, 16, 3, 3})}},
      {"conv_transpose", {image, half({16, 24, 3, 3})}},
      {"copy", {rows.stored(Storage::transposed)}},
      {"cross_entropy", {rows, labels}},
      {"cross_entropy_backward", {half({}), rows, labels}},
      {"cumsum", {rows}},
      {"dropout", {rows}},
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

bool has_reference(const Trial& trial) {
  bench::Problem problem;
  for (const Data& input : trial.inputs)
    problem.tensors.push_back({input.shape, [&input](int64_t i) { return input.values.at(i); }});
  problem.set_numbers(library_kernel(trial.kernel).parameters(), trial.settings);
  return static_cast<bool>(bench::reference_for(trial.kernel, problem));
}

/// Allows two roundings to bf16, of the element or of a typical one.
void check_same(const Data& found, const Data& expected) {
  REQUIRE(found.shape == expected.shape);
  if (is_integer(found.dtype)) {
    CHECK(found.values == expected.values);
    return;
  }
  double squares = 0;
  for (const double value : expected.values) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(expected.values.size()));
  int wrong = 0;
  for (size_t i = 0; i < found.values.size(); ++i)
    wrong += !(std::abs(found.values[i] - expected.values[i]) <=
               (std::abs(expected.values[i]) + typical) / 64);
  CHECK(wrong == 0);
}

bool lacks_types(std::string_view kernel, const Target& target) {
  if (kernel == "matmul_mx") return !target.tensor_memory && !target.warp_block_scales;
  return kernel == "scaled_matmul" && !target.fp8;
}

TEST_CASE("every kernel is right on every target, with no finding and no spill") {
  const std::vector<Trial> all = trials();
  for (const Kernel& kernel : library()) {
    DYNAMIC_SECTION(kernel.name()) {
      const auto listed = std::ranges::find(all, kernel.name(), &Trial::kernel);
      REQUIRE(listed != all.end());
      Trial trial = *listed;
      // The kernel's own tests hold its result on this target to a reference.
      trial.target = kernel.name() == "matmul_mx" ? "sm_100a" : "sm_90a";
      const std::vector<Data> expected = results(trial);
      for (const Target& target : targets()) {
        if (lacks_types(kernel.name(), target)) continue;
        trial.target = target.name;
        INFO(trial.target);
        if (has_reference(trial)) {
          check(trial);
          continue;
        }
        for_each_result(trial, [&](const std::vector<Data>& found) {
          for (size_t i = 0; i < found.size(); ++i) check_same(found[i], expected[i]);
        });
      }
      for (const auto& variant : kernel.known_variants()) {
        INFO(variant->target);
        for (const detail::Resources& used : variant->resources) CHECK(used.spilled_bytes == 0);
      }
    }
  }
}

TEST_CASE("the plain kernels use each target's best product") {
  const std::map<std::string_view, std::string> best{
      {"sm_90a", "wgmma.mma_async"}, {"sm_100a", "tcgen05.mma"}, {"sm_103a", "tcgen05.mma"}};
  for (Trial trial : trials()) {
    if (!trial.kernel.ends_with("_plain")) continue;
    for (const Target& target : targets()) {
      trial.target = target.name;
      results(trial);
    }
    const auto variants = library_kernel(trial.kernel).known_variants();
    CHECK(variants.size() >= targets().size());
    for (const auto& variant : variants) {
      INFO(trial.kernel << " for " << variant->target);
      const auto special = best.find(variant->target);
      CHECK((variant->ptx.find("mma.sync.aligned.m16n8k16") == std::string::npos) ==
            (special != best.end()));
      if (special != best.end()) CHECK(variant->ptx.find(special->second) != std::string::npos);
    }
  }
}

}  // namespace
}  // namespace kiln::test
