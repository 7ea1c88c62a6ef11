// Cards and contexts that have fewer SMs, or take fewer blocks in a cluster, than their target.
#include <dlfcn.h>

#include <catch2/generators/catch_generators.hpp>

#include "kernels/library.h"
#include "runtime/plan.h"
#include "tests/compiler/targets/trials.h"
#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

int widest_cluster(const detail::Variant& variant) {
  int widest = 1;
  for (const detail::Launch& launch : variant.plan.launches)
    widest = std::max(widest, launch.cluster[0]);
  return widest;
}

TEST_CASE("long rows get clusters that the card takes") {
  const int most = GENERATE(8, 2);
  const Data rows = half({2, 45001}), others = half(rows.shape), weight = half({45001});
  const Data labels = integers(i64, {2}, 0, 45000), longest = half({1, 300008});
  for (Trial trial : std::vector<Trial>{{"softmax", {rows}},
                                        {"softmax", {longest}},
                                        {"softmax_backward", {others, rows}},
                                        {"layer_norm", {rows, weight, weight}},
                                        {"layer_norm_backward", {others, rows, weight}},
                                        {"rms_norm", {rows, weight}},
                                        {"rms_norm_backward", {others, rows, weight}},
                                        {"cross_entropy", {rows, labels}},
                                        {"cross_entropy_backward", {half({}), rows, labels}},
                                        {"cumsum", {rows}},
                                        {"sum", {rows}},
                                        {"argmax", {rows}},
                                        {"gemv", {rows, weight}}}) {
    trial.max_cluster = most;
    check(trial);
  }
}

TEST_CASE("a cluster that the author has fixed, and the card refuses, is an error at its line") {
  const Kernel kernel = jit([] {
    const Tensor y = output({12}, i32);
    launch({.grid = 12, .cluster = 12}, [&] { store(y[block()], cluster_rank()); });
  });
  const auto card = make_simulator({.max_cluster = 8});
  CHECK_THAT(error_of(Error::Kind::bad_input, [&] { run(kernel, *card); }),
             ContainsSubstring("small_cards_test.cpp:") &&
                 ContainsSubstring("does not take clusters of 12"));
  CHECK(run(kernel, simulator())[0].integers() == table(12, [](int i) { return i; }));
}

TEST_CASE("a whole H100 or H200 keeps its widest clusters") {
  if (!has_gpu() || gpu().target() != "sm_90a" || gpu().sm_count() != 132)
    SKIP("needs a Hopper with 132 SMs");
  for (const int blocks : {10, 13, 16}) {
    const Kernel softmax = library_kernel("softmax").with({});
    softmax.prepare(gpu(), call_with(row_major(nullptr, f32, {4, int64_t{4096} * blocks})));
    CHECK(widest_cluster(*softmax.known_variants().at(0)) == blocks);
  }
}

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = dlsym(driver, name);
  if (function == nullptr) SKIP("needs a driver with green contexts");
  INFO(name);
  REQUIRE(reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0);
}

/// A stream whose work runs on the first 8 SMs of GPU 0.
void* green_stream() {
  constexpr int sm_resource = 1, default_stream = 1, non_blocking = 1;
  std::array<uint64_t, 64> whole{}, part{};  // Each has room for a CUdevResource.
  unsigned parts = 1;
  void *description = nullptr, *context = nullptr, *stream = nullptr;
  call_driver("cuDeviceGetDevResource", 0, &whole, sm_resource);
  call_driver("cuDevSmResourceSplitByCount", &part, &parts, &whole, nullptr, 0, 8);
  call_driver("cuDevResourceGenerateDesc", &description, &part, 1);
  call_driver("cuGreenCtxCreate", &context, description, 0, default_stream);
  call_driver("cuGreenCtxStreamCreate", &stream, context, non_blocking, 0);
  return stream;
}

TEST_CASE("kernels fit a green context") {
  if (!has_gpu()) SKIP("needs a GPU");
  const Array counts(gpu(), i32, {1}), x = counting(gpu(), f32, {3, 60000}, 7),
                                       y(gpu(), f32, {3, 60000});
  const Stream stream(gpu(), green_stream());
  const Kernel count_sms = jit([] {
    const Tensor count = output({1}, i32);
    const Value sms = sm_count();
    launch({.grid = resident_blocks(), .warps = 4, .cooperative = true}, [&] {
      sync_grid();
      for (auto _ : when(block() == 0)) store(count[0], sms);
    });
  });
  for (const auto& [where, sms] : {std::pair(stream, 8), {Stream(gpu()), gpu().sm_count()}}) {
    count_sms(where, counts);
    gpu().synchronize(where.handle);
    CHECK(counts.integers()[0] == sms);
  }

  library_kernel("cumsum")(stream, x, y);
  gpu().synchronize(stream.handle);
  std::vector<int64_t> expected = x.integers();
  for (auto row = expected.begin(); row != expected.end(); row += 60000)
    std::partial_sum(row, row + 60000, row);
  CHECK(y.integers() == expected);
}

}  // namespace
}  // namespace kiln::test
