#include "tools/kiln/bench/rig.h"

#include <chrono>

#include "runtime/internal/race.h"

namespace kiln::bench {
namespace {

std::string explain_driver_status(void* driver, int status) {
  const char* text = nullptr;
  if (void* describe = dlsym(driver, "cuGetErrorString"))
    reinterpret_cast<int (*)(int, const char**)>(describe)(status, &text);
  return text ? text : "CUDA error " + std::to_string(status);
}

}  // namespace

Rig::Rig(Device& device) : device_(device) {
  if (device.is_simulator()) return;
  // cuBLASLt and the driver's copies use the thread's context.
  int handle = 0;
  void* context = nullptr;
  driver_ = LibraryHandle({"libcuda.so.1"}, explain_driver_status);
  driver_->call("cuDeviceGet", &handle, device.ordinal());
  driver_->call("cuDevicePrimaryCtxRetain", &context, handle);
  driver_->call("cuCtxSetCurrent", context);
}

size_t Rig::l2_bytes() const { return device_.card().value_or(detail::Card()).l2_bytes; }

void Rig::copy(void* destination, const void* source, size_t bytes) {
  if (!driver_) return device_.copy(destination, source, bytes);
  driver_->call("cuMemcpyDtoDAsync_v2", destination, source, bytes, static_cast<void*>(nullptr));
}

std::vector<double> Rig::race(const std::vector<Contender>& contenders, double seconds) {
  std::vector<std::function<void()>> runs;
  runs.reserve(contenders.size());
  for (const Contender& contender : contenders) runs.emplace_back([&] { contender(turn_++); });
  if (driver_) return detail::race(device_, runs, seconds);
  std::vector<double> times;
  for (const auto& run : runs) {
    const auto start = std::chrono::steady_clock::now();
    run();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return times;
}

}  // namespace kiln::bench
