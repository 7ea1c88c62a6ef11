#include "runtime/c_api.h"

#include <dlpack/dlpack.h>

#include "runtime/bundle.h"
#include "tests/runtime/check.h"

/// The call fails with `status`, and its message holds `text`.
#define CHECK_STATUS(status, text, ...) \
  CHECK((__VA_ARGS__) == (status));     \
  CHECK_THAT(kiln_last_error(), Catch::Matchers::ContainsSubstring(text))

namespace kiln::test {
namespace {

struct CFixture {
  CFixture() {
    BundleWriter writer;
    for (const Kernel& kernel : {scale_kernel(), total_kernel()})
      writer.add(kernel, "sm_90a", call_with(view_at(0, f32, {3})));
    bundle = writer.bytes();
    REQUIRE(kiln_parse_bundle(bundle.data(), bundle.size(), &module) == KILN_OK);
    REQUIRE(kiln_find_kernel(module, "scale", &scale) == KILN_OK);
    for (kiln_argument* argument : {&x, &y}) {
      const int64_t length = 3;
      void* memory = nullptr;
      REQUIRE(kiln_allocate(device, 12, &memory) == KILN_OK);
      REQUIRE(kiln_row_major(memory, KILN_F32, 1, &length, &argument->tensor) == KILN_OK);
    }
    const std::array<float, 3> numbers{1, 2, 4};
    REQUIRE(kiln_upload(device, x.tensor.data, numbers.data(), 12) == KILN_OK);
  }
  ~CFixture() {
    for (const kiln_argument* argument : {&x, &y}) kiln_release(device, argument->tensor.data);
    kiln_free_module(module);
  }

  kiln_status launch(const std::vector<kiln_argument>& arguments) const {
    return kiln_launch(scale, device, nullptr, arguments.data(), arguments.size(), nullptr, 0);
  }

  std::string bundle;
  kiln_device* device = kiln_simulator();
  kiln_module* module = nullptr;
  const kiln_kernel* scale = nullptr;
  kiln_argument x{.kind = KILN_TENSOR}, y{.kind = KILN_TENSOR};
};

TEST_CASE_METHOD(CFixture, "C lists, queries and launches a bundle's kernels") {
  CHECK(kiln_kernel_name(module, 1) == std::string("total"));
  CHECK(kiln_kernel_name(module, 2) == nullptr);

  kiln_tensor output{};
  size_t count = 0, bytes = 0;
  CHECK(kiln_outputs(scale, device, &x, 1, nullptr, &count) == KILN_OK);
  REQUIRE(count == 1);
  CHECK(kiln_outputs(scale, device, &x, 1, &output, &count) == KILN_OK);
  CHECK((output.dtype == KILN_F32 && output.rank == 1 && output.shape[0] == 3));
  const kiln_kernel* total = nullptr;
  REQUIRE(kiln_find_kernel(module, "total", &total) == KILN_OK);
  CHECK(kiln_workspace_bytes(total, device, &x, 1, &bytes) == KILN_OK);
  CHECK(bytes == 256);

  std::array<float, 3> result{};
  CHECK(kiln_prepare(scale, device, &x, 1) == KILN_OK);
  CHECK(launch({x, {"factor", KILN_INTEGER, 3}, y}) == KILN_OK);
  CHECK(kiln_synchronize(device, nullptr) == KILN_OK);
  CHECK(kiln_download(device, result.data(), y.tensor.data, 12) == KILN_OK);
  CHECK(result == std::array<float, 3>{3, 6, 12});
}

TEST_CASE_METHOD(CFixture, "each mistake in C is a status and a message") {
  const auto changed = [&](const auto& change) {
    kiln_argument argument = x;
    change(argument.tensor);
    return launch({argument, y});
  };
  CHECK_STATUS(KILN_BAD_INPUT, "'x' has an unknown dtype", changed([](auto& t) { t.dtype = 268; }));
  CHECK_STATUS(KILN_BAD_INPUT, "'x' has 9 axes", changed([](auto& t) { t.rank = 9; }));
  CHECK_STATUS(KILN_BAD_INPUT, "'x' is on GPU 1", changed([](auto& t) { t.device = 1; }));
  CHECK_STATUS(KILN_BAD_INPUT, "unknown kind 7", launch({{.kind = 7}}));
  CHECK_STATUS(KILN_BAD_INPUT, "more than 64", launch(std::vector(65, x)));
  CHECK_STATUS(KILN_BAD_INPUT, "'kernel' is null", kiln_prepare(nullptr, device, &x, 1));
  CHECK_STATUS(KILN_BAD_INPUT, "'arguments' is null", kiln_prepare(scale, device, nullptr, 1));
  CHECK_STATUS(KILN_BAD_INPUT, "no kernel 'shift'", kiln_find_kernel(module, "shift", &scale));
  CHECK_STATUS(KILN_BAD_INPUT, "cannot load a bundle",
               kiln_parse_bundle(bundle.data(), 99, &module));
  CHECK_STATUS(KILN_BAD_INPUT, "absent.kiln", kiln_read_bundle("absent.kiln", &module));
  const std::array<int64_t, 9> shape{};
  CHECK_STATUS(KILN_BAD_INPUT, "9 axes",
               kiln_row_major(nullptr, KILN_F32, 9, shape.data(), &x.tensor));
  const DLManagedTensorVersioned newer{.version = {2, 0}};
  CHECK_STATUS(KILN_BAD_INPUT, "DLPack version 2", kiln_from_dlpack_versioned(&newer, &x.tensor));
  // None of them changed what it was to fill.
  CHECK(launch({x, y}) == KILN_OK);
}

TEST_CASE("a DLTensor becomes a tensor of C") {
  std::array<float, 6> numbers{};
  std::array<int64_t, 2> shape{2, 3};
  const DLTensor source{numbers.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data()};
  kiln_tensor tensor{};
  REQUIRE(kiln_from_dltensor(&source, &tensor) == KILN_OK);
  CHECK((tensor.data == numbers.data() && tensor.dtype == KILN_F32 && tensor.strides[0] == 3));
}

TEST_CASE_METHOD(CFixture, "no exception of any type leaves a C function") {
  struct Throwing : IdleDevice {
    void synchronize(void*) override { throw 1; }
    void upload(void*, const void*, size_t) override { throw Error("race", Error::Kind::finding); }
    void* allocate(size_t) override { throw std::bad_alloc(); }
  } throwing;
  auto* broken = reinterpret_cast<kiln_device*>(static_cast<Device*>(&throwing));
  void* memory = nullptr;
  CHECK_STATUS(KILN_FINDING, "race", kiln_upload(broken, nullptr, nullptr, 0));
  CHECK_STATUS(KILN_FAILURE, "unknown exception", kiln_synchronize(broken, nullptr));
  CHECK_STATUS(KILN_FAILURE, "bad_alloc", kiln_allocate(broken, 1, &memory));
}

}  // namespace
}  // namespace kiln::test
