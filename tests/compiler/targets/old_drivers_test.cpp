// A driver for CUDA 12 compiles Kiln's PTX itself, with the assembler of its own release.
#include <unistd.h>

#include <cstdio>
#include <set>

#include "dsl/cuda.h"
#include "kernels/library.h"
#include "runtime/plan.h"
#include "tests/compiler/targets/trials.h"
#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

std::string version_of(const detail::Variant& variant) {
  const size_t start = variant.ptx.find(".version ");
  return variant.ptx.substr(start, variant.ptx.find('\n', start) - start);
}

bool oldest_ptxas_takes(const detail::Variant& variant) {
  if (access(OLDEST_PTXAS, X_OK) != 0) SKIP("needs ptxas 12.0, which the build fetches");
  const auto assembles = [&](const std::string& level) {
    const std::string command =
        "'" OLDEST_PTXAS "' " + level + " -w -o /dev/null -arch " + variant.target + " /dev/stdin";
    FILE* input = popen(command.c_str(), "w");  // NOLINT(bugprone-command-processor)
    REQUIRE(input != nullptr);
    std::fwrite(variant.ptx.data(), 1, variant.ptx.size(), input);
    return pclose(input) == 0;
  };
  // A driver optimises. That is slow, and matters only where the code is short of registers.
  return assembles("-O0") || assembles("-O3");
}

TEST_CASE("the library assembles with ptxas 12.0, but for the features that need more") {
  const std::set<std::string> old_targets{"sm_80", "sm_86", "sm_89", "sm_90a"};
  const std::string newer_features =
      R"(\.version 8\.[124] // for .*\.(cpp|h):\d+: .*(st\.async|Sparse WGMMA|FP8|e4m3|e5m2).*)";
  for (const Trial& trial : library_trials()) {
    const Kernel& kernel = library_kernel(trial.kernel);
    std::vector<Argument> arguments;
    for (const Data& input : trial.inputs)
      arguments.emplace_back(row_major(nullptr, input.dtype, input.shape));
    for (const std::string& name : old_targets)
      if (target_named(name).fp8 || !needs_fp8(trial))
        kernel.variant(name, {arguments, trial.settings});

    // These include what the other tests have compiled, such as the largest tiles.
    for (const auto& variant : kernel.known_variants()) {
      if (!old_targets.contains(variant->target)) continue;
      INFO(trial.kernel << " for " << variant->target << " has " << version_of(*variant));
      if (version_of(*variant) == ".version 8.0") {
        CHECK(oldest_ptxas_takes(*variant));
      } else {
        CHECK_THAT(version_of(*variant), Catch::Matchers::Matches(newer_features));
      }
    }
  }
}

Kernel storing(const std::function<Value()>& value) {
  return jit([=] {
    const Tensor y = output({1}, f32);
    launch({.warps = 1}, [&] { store(y[0], value()); });
  });
}

TEST_CASE("PTX gets the lowest version that its code needs") {
  const Kernel plain = storing([] { return cast(1, f32); });
  for (const auto& [name, version] :
       {std::pair("sm_90a", "8.0"), {"sm_100a", "8.6"}, {"sm_103a", "8.8"}, {"sm_120a", "8.7"}})
    CHECK(version_of(*plain.variant(name, call_with())) == std::string(".version ") + version);

  const Kernel newer = storing([] {
    inline_ptx(".reg .b32 bytes; mov.u32 bytes, %aggr_smem_size;", {}, {});
    inline_ptx("fence.acquire.sync_restrict::shared::cluster.cluster;", {}, {});
    return cast(1, f32);
  });
  CHECK_THAT(version_of(*newer.variant("sm_90a", call_with())),
             StartsWith(".version 8.6 // for ") && ContainsSubstring("old_drivers_test.cpp:"));
}

TEST_CASE("CUDA C++ needs no newer driver than its own code does") {
  const Kernel kernel = storing([] {
    return call_cuda("__device__ float f(float x) { return j0f(x); }", "f", f32,
                     {cast(block(), f32)});
  });
  CHECK(oldest_ptxas_takes(*kernel.variant("sm_90a", call_with())));
}

}  // namespace
}  // namespace kiln::test
