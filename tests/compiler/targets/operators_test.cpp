// Runs every library kernel on every target.

#include <algorithm>
#include <map>

#include "compiler/targets/target.h"
#include "kernels/library.h"
#include "runtime/plan.h"
#include "tests/compiler/targets/references.h"
#include "tests/compiler/targets/trials.h"
#include "tools/kiln/bench/reference.h"

namespace kiln::test {
namespace {

bool has_reference(const Trial& trial) {
  bench::Problem problem;
  for (const Data& input : trial.inputs)
    problem.tensors.push_back({input.shape, [&input](int64_t i) { return input.values.at(i); }});
  problem.set_numbers(library_kernel(trial.kernel).parameters(), trial.settings);
  return static_cast<bool>(bench::reference_for(trial.kernel, problem));
}

void check_on(const Target& target, Trial trial) {
  trial.target = target.name;
  if (has_reference(trial))
    check(trial);
  else
    for_each_result(trial, [&](const std::vector<Data>& found) { check_on_host(trial, found); });
  for (const auto& variant : library_kernel(trial.kernel).known_variants())
    for (const detail::Resources& used : variant->resources)
      if (variant->target == target.name) CHECK(used.spilled_bytes == 0);
}

const std::vector<Trial>& trials() {
  static const std::vector<Trial> all = library_trials();
  return all;
}

TEST_CASE("every library kernel has a trial") {
  for (const Kernel& kernel : library()) {
    INFO("add " << kernel.name() << " to trials.cpp");
    CHECK(std::ranges::count(trials(), kernel.name(), &Trial::kernel) == 1);
  }
}

TEST_CASE("every kernel is right on every target, with no finding and no spill") {
  for (const Target& target : targets()) {
    DYNAMIC_SECTION(target.name) {
      for (const Trial& trial : trials()) {
        if (!target.fp8 && needs_fp8(trial)) continue;
        DYNAMIC_SECTION(trial.kernel) { check_on(target, trial); }
      }
    }
  }
}

TEST_CASE("a card with clusters of 8 runs every kernel") {
  for (Trial trial : trials()) {
    trial.max_cluster = 8;
    DYNAMIC_SECTION(trial.kernel) { check_on(target_named("sm_90a"), trial); }
  }
}

Argument unbacked(DType type, std::initializer_list<int64_t> shape) {
  return row_major(nullptr, type, shape);
}

TEST_CASE("large calls, which get the largest tiles, fit every target with no spill") {
  const Argument square = unbacked(bf16, {4096, 4096}), heads = unbacked(bf16, {2, 16, 4096, 128});
  const Argument wide_heads = unbacked(bf16, {2, 16, 4096, 256});
  const std::pair<const char*, std::vector<Argument>> calls[] = {
      {"matmul", {square, square}},
      {"matmul_plain", {square, square}},
      {"attention", {wide_heads, wide_heads, wide_heads}},
      {"attention_plain", {heads, heads, heads}},
      {"conv", {unbacked(bf16, {32, 128, 56, 56}), unbacked(bf16, {256, 128, 3, 3})}},
      {"grouped_matmul", {square, unbacked(bf16, {8, 4096, 4096}), unbacked(i32, {8})}},
      {"sparse_matmul", {unbacked(bf16, {4096, 2048}), unbacked(u16, {64, 16384}), square}},
      {"softmax", {unbacked(f32, {256, 262144})}}};
  for (const Target& target : targets()) {
    for (const auto& [kernel, arguments] : calls) {
      INFO(kernel << " for " << target.name);
      CHECK(library_kernel(kernel).variant(target.name, {arguments})->warnings ==
            std::vector<std::string>());
    }
  }
  const Argument narrow[] = {unbacked(e4m3, {2, 16, 4096, 256}), unbacked(e4m3, {2, 16, 4096, 256}),
                             unbacked(e4m3, {2, 16, 4096, 256})};
  CHECK(library_kernel("attention").variant("sm_89", {narrow})->warnings ==
        std::vector<std::string>());
  const Argument columns[] = {unbacked(f32, {8192, 8192})};
  const Named down[] = {{"axis", 0}};
  CHECK(library_kernel("cumsum").variant("sm_120a", {columns, down})->warnings ==
        std::vector<std::string>());
}

TEST_CASE("no kernel releases the next launch before its own wait") {
  int releases = 0;
  for (const Trial& trial : trials()) {
    if (!trial.kernel.starts_with("matmul") && !trial.kernel.ends_with("decode")) continue;
    results(trial);
    for (const auto& variant : library_kernel(trial.kernel).known_variants()) {
      const std::string& ptx = variant->ptx;
      for (size_t at = 0;
           (at = ptx.find("griddepcontrol.launch_dependents", at + 1)) != ptx.npos;) {
        INFO(trial.kernel << " for " << variant->target);
        ++releases;
        const size_t wait = ptx.rfind("griddepcontrol.wait", at);
        CHECK((wait != ptx.npos && ptx.find("$L__", wait) > at && ptx.find(".entry", wait) > at));
      }
    }
  }
  CHECK(releases >= 4);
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
