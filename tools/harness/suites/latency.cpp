// Prints, for each kernel, the host's microseconds for a call through Kiln, for one on new memory,
// and for a bare cuLaunchKernelEx of the same entry with arguments, tensor maps too, that were made
// beforehand.
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "kernels/library.h"
#include "runtime/array.h"
#include "runtime/cuda/driver.h"
#include "runtime/error.h"
#include "runtime/plan.h"

namespace {

using namespace kiln;

/// Keeps what a launch would give the driver.
class Recorder : public Device {
 public:
  explicit Recorder(const detail::Launch& launch) : launch_(launch) {}

  std::string name() const override { return gpu().name(); }
  std::string_view target() const override { return gpu().target(); }
  int sm_count() const override { return gpu().sm_count(); }
  bool is_simulator() const override { return false; }
  int ordinal() const override { return 0; }
  void* allocate(size_t) override { throw Error("the kernel needs workspace"); }
  void release(void*) noexcept override {}
  void upload(void*, const void*, size_t) override {}
  void download(void*, const void*, size_t) override {}
  void fill(void*, uint8_t, size_t, void*) override {}
  void synchronize(void*) override {}
  detail::Function load(std::string_view ptx, std::span<const char> cubin, std::string_view entry,
                        uint32_t shared_bytes) override {
    return gpu().load(ptx, cubin, entry, shared_bytes);
  }
  int resident_blocks(detail::Function loaded, const detail::LaunchConfig& with) override {
    return gpu().resident_blocks(loaded, with);
  }
  void encode_tensor_map(const detail::TensorMapSpec& spec, void* map) override {
    gpu().encode_tensor_map(spec, map);
  }
  void launch(detail::Function, const detail::LaunchConfig& with, void** passed, void*) override {
    config = with;
    slots_.resize(launch_.arguments.size());
    for (size_t i = 0; i < slots_.size(); ++i) {
      std::memcpy(&slots_[i], passed[i], launch_.arguments[i].is_tensor_map ? sizeof(Slot) : 8);
      arguments.push_back(&slots_[i]);
    }
  }

  detail::LaunchConfig config;
  std::vector<void*> arguments;

 private:
  struct alignas(128) Slot {
    std::array<char, 128> bytes;
  };

  const detail::Launch& launch_;
  std::vector<Slot> slots_;
};

template <class... Arguments>
auto* driver_function(const char* name) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

/// Few, so that the driver's queue never fills.
constexpr int runs = 100;

template <class Launch>
double time_batch(const Launch& launch) {
  gpu().synchronize(nullptr);
  const auto start = std::chrono::steady_clock::now();
  for (int run = 0; run < runs; ++run) launch();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
             .count() /
         runs;
}

void measure(const char* name, const std::vector<int64_t>& shape) {
  const Kernel& kernel = library_kernel(name);
  Device& device = gpu();
  const Array a(device, bf16, shape), b(device, bf16, shape), c(device, bf16, shape);
  const auto variant = kernel.variant(device.target(), call_with(a, b, c));
  const detail::Launch& planned = variant->plan.launches.at(0);
  Recorder recorder(planned);
  kernel(recorder, a, b, c);

  constexpr int most_shared_bytes = 8;
  void *module = nullptr, *function = nullptr;
  driver_function<void**, const void*>("cuModuleLoadData")(&module, variant->cubins[0].data());
  driver_function<void**, void*, const char*>("cuModuleGetFunction")(&function, module,
                                                                     planned.entry.c_str());
  driver_function<void*, int, int>("cuFuncSetAttribute")(function, most_shared_bytes,
                                                         planned.shared_bytes);
  const auto& [grid, block, cluster, shared_bytes, cooperative, dependent, regions] =
      recorder.config;
  std::vector<cuda::LaunchAttribute> attributes;
  if (cluster[0] > 1) attributes.push_back({cuda::LaunchAttribute::cluster, {cluster[0], 1, 1}});
  if (dependent) attributes.push_back({cuda::LaunchAttribute::dependent, {1}});
  const cuda::LaunchConfig config{
      {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]},          shared_bytes, nullptr,
      attributes.data(),           static_cast<unsigned>(attributes.size())};
  auto* launch =
      driver_function<const cuda::LaunchConfig*, void*, void**, void**>("cuLaunchKernelEx");

  // An output that moves on at each call, as no earlier call's did.
  constexpr int rounds = 101, step = 128;
  const Array spare(device, bf16, {element_count(c) + int64_t{rounds} * runs * step});
  TensorView moving = row_major(spare.view().data, bf16, shape);
  const auto first_call = [&] {
    kernel(device, a, b, moving);
    moving.data = static_cast<uint16_t*>(moving.data) + step;
  };

  std::vector<double> ours, first, bare;
  for (int round = 0; round < rounds; ++round) {
    ours.push_back(time_batch([&] { kernel(device, a, b, c); }));
    first.push_back(time_batch(first_call));
    bare.push_back(time_batch([&] {
      if (launch(&config, function, recorder.arguments.data(), nullptr) != 0) {
        throw Error("cuLaunchKernelEx failed");
      }
    }));
  }
  std::printf("%s %zu", name, planned.tensor_maps.size());
  for (std::vector<double>* times : {&ours, &first, &bare}) {
    std::ranges::sort(*times);
    std::printf(" %.3f", (*times)[rounds / 2]);
  }
  std::printf("\n");
}

}  // namespace

int main() try {
  measure("add", {1024});
  measure("matmul", {2048, 2048});
} catch (const Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
