#include <dlfcn.h>

#include <catch2/generators/catch_generators.hpp>
#include <numeric>
#include <thread>

#include "runtime/bundle.h"
#include "runtime/sim/simulator.h"
#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

Device& the_gpu() {
  if (!has_gpu()) SKIP("no GPU");
  return gpu();
}

Device& each_device() { return GENERATE(false, true) ? the_gpu() : simulator(); }

/// Calls the driver as a user's program would.
template <class... Arguments>
void cuda(const char* name, Arguments... arguments) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  CAPTURE(name);
  REQUIRE(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) == 0);
}

CUstream_st* new_stream() {
  CUstream_st* stream = nullptr;
  cuda("cuStreamCreate", &stream, 1U);
  return stream;
}

Array ones(Device& device, int64_t count) {
  return {device, f32, {count}, std::vector(count, 1.0F)};
}

/// Two halves of `scale`, side by side.
Kernel halves_kernel() {
  return hand_made("halves", {{"x"}}, [](Builder& b) {
    const ExprId n = b.op(Op::extent, 0, 0), half = b.op(Op::div, n, b.constant(2));
    const int y = b.output(f32, {n});
    for (int part : {0, 1}) {
      const ExprId offset = b.op(Op::mul, half, b.constant(4 * part));
      const auto at = [&](int tensor) { return b.op(Op::add, b.op(Op::address, tensor), offset); };
      b.launch("scale", half, 1, {at(0), b.constant(0x40400000), half, at(y)}).beside_previous =
          part == 1;
    }
  });
}

TEST_CASE("an array converts its elements and can be viewed with strides") {
  Device& device = each_device();
  const Array x(device, bf16, {2, 3}, {1, 2, 3, 4, 5, 257});
  CHECK(x.floats() == std::vector<float>{1, 2, 3, 4, 5, 256});
  CHECK(x.strided({3, 2}, {1, 3}).doubles() == std::vector<double>{1, 4, 2, 5, 3, 256});
  CHECK(x.strided({2, 2}, {0, -2}, 4).integers() == std::vector<int64_t>{5, 3, 5, 3});
  const std::vector<int64_t> large{INT64_MAX - 1};
  CHECK(Array(device, i64, {}, large).integers() == large);
  CHECK(Array(device, f32, {0, 4}).floats().empty());
  CHECK(Array::from_bytes(device, bf16, {6}, x.bytes()).floats() == x.floats());
  CHECK_ERROR("needs 2 values, not 3", Array(device, f32, {2}, {1, 2, 3}));
  CHECK_ERROR("outside its array", x.strided({2}, {3}, 3));
  CHECK_ERROR("past any memory", Array(device, f32, {1 << 30, 1 << 30, 1 << 30}));
}

TEST_CASE("a plan's launches compute") {
  Device& device = each_device();
  std::vector<float> values(130), expected(130);
  std::iota(values.begin(), values.end(), 0.0F);
  for (int i = 0; i < 130; ++i) expected[i] = 3.0F * i;
  const Array x(device, f32, {130}, values);
  CHECK(run(scale_kernel(), device, x, Named{"factor", 3})[0].floats() == expected);
  CHECK(run(halves_kernel(), device, x)[0].floats() == expected);
  CHECK(run(scale_kernel(), device, ones(device, 0))[0].floats().empty());
  scale_kernel()(device, x, x, Named{"factor", 3});
  CHECK(x.floats() == expected);
}

TEST_CASE("zeroed workspace is zero at every call") {
  Device& device = each_device();
  const Kernel total = total_kernel();
  const Array x = ones(device, 120), y(device, f32, {}), scratch = ones(device, 64);
  for (int call = 0; call < 2; ++call) {
    CHECK(run(total, device, x)[0].floats() == std::vector{120.0F});
    total(device, x, y, WorkspaceView{scratch.view().data, 256});
    CHECK(y.floats() == std::vector{120.0F});
  }
}

TEST_CASE("two streams share a kernel that needs workspace") {
  Device& device = the_gpu();
  const Kernel total = total_kernel();
  const std::array inputs{ones(device, 30000), ones(device, 50000)};
  const std::array streams{new_stream(), new_stream()};
  const Array results(device, f32, {200});
  for (int i = 0; i < 200; ++i) total(streams[i % 2], inputs[i % 2], results.strided({}, {}, i));
  CHECK(results.strided({100}, {2}).floats() == std::vector(100, 30000.0F));
  CHECK(results.strided({100}, {2}, 1).floats() == std::vector(100, 50000.0F));
}

TEST_CASE("a captured graph replays after its kernels' handles are gone") {
  Device& device = the_gpu();
  const Array x = ones(device, 1000), tripled(device, f32, {1000}), y(device, f32, {});
  CUstream_st* stream = new_stream();
  void *graph = nullptr, *executable = nullptr;
  cuda("cuStreamBeginCapture_v2", stream, 0);
  halves_kernel()(stream, x, tripled);
  total_kernel()(stream, tripled, y);
  cuda("cuStreamEndCapture", stream, &graph);
  cuda("cuGraphInstantiateWithFlags", &executable, graph, 0ULL);
  for (const float expected : {3000.0F, 6000.0F}) {
    cuda("cuGraphLaunch", executable, stream);
    scale_kernel()(stream, x, x);
    CHECK(y.floats() == std::vector{expected});
  }
}

TEST_CASE("a thread with no context launches on the tensors' GPU") {
  const Array x = ones(the_gpu(), 3);
  std::thread([&] { scale_kernel()(static_cast<CUstream_st*>(nullptr), x, x); }).join();
  CHECK(x.floats() == std::vector<float>{2, 2, 2});
}

}  // namespace
}  // namespace kiln::test
