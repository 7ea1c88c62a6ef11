#include "tools/kiln/bench/rig.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "tools/kiln/bench/library_handle.h"

namespace kiln::bench {
namespace {

using Clock = std::chrono::steady_clock;

class SimulatorRig final : public Rig {
 public:
  using Rig::Rig;

  void* stream() const override { return nullptr; }
  size_t l2_bytes() const override { return 0; }
  void copy(void* destination, const void* source, size_t bytes) override {
    std::memcpy(destination, source, bytes);
  }

  std::vector<double> race(const std::vector<Contender>& contenders, double) override {
    std::vector<double> seconds;
    for (const Contender& contender : contenders) {
      const Clock::time_point start = Clock::now();
      contender(0);
      seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    return seconds;
  }
};

std::string explain_driver_status(void* driver, int status) {
  const char* text = nullptr;
  if (void* describe = dlsym(driver, "cuGetErrorString"))
    reinterpret_cast<int (*)(int, const char**)>(describe)(status, &text);
  return text ? text : "CUDA error " + std::to_string(status);
}

/// Its stream and events last as long as the process, as the device does.
class GpuRig final : public Rig {
 public:
  explicit GpuRig(Device& device) : Rig(device) {
    constexpr int l2_cache_size_attribute = 38;
    int handle = 0;
    void* context = nullptr;
    driver_.call("cuDeviceGet", &handle, device.ordinal());
    driver_.call("cuDevicePrimaryCtxRetain", &context, handle);
    driver_.call("cuCtxSetCurrent", context);
    driver_.call("cuDeviceGetAttribute", &l2_bytes_, l2_cache_size_attribute, handle);
    // With no flags, the stream is ordered with the uploads and downloads on the default stream.
    driver_.call("cuStreamCreate", &stream_, 0U);
  }

  void* stream() const override { return stream_; }
  size_t l2_bytes() const override { return l2_bytes_; }
  void copy(void* destination, const void* source, size_t bytes) override {
    driver_.call("cuMemcpyDtoDAsync_v2", destination, source, bytes, stream_);
  }

  std::vector<double> race(const std::vector<Contender>& contenders, double seconds) override {
    constexpr double batch_seconds = 3e-3;
    constexpr double most_runs_a_round = 128;  // The driver's queue must hold a whole round.
    const size_t count = contenders.size();
    std::vector<int> runs(count, 1);
    round(contenders, runs, 0);  // Loads modules and wakes the clocks.
    const std::vector<double> estimates = round(contenders, runs, 0);
    double round_seconds = 0;
    for (size_t i = 0; i < count; ++i) {
      const double most = std::max(1.0, most_runs_a_round / static_cast<double>(count));
      runs[i] = static_cast<int>(std::clamp(batch_seconds / (estimates[i] + 1e-9), 1.0, most));
      round_seconds += runs[i] * estimates[i];
    }

    // The first quarter of the rounds only brings the card to its steady state.
    const auto rounds = static_cast<size_t>(std::clamp(seconds / (round_seconds + 1e-3), 4.0, 1e5));
    std::vector<std::vector<double>> samples(count);
    for (size_t r = 0; r < rounds; ++r) {
      const std::vector<double> times = round(contenders, runs, r);
      for (size_t i = 0; i < count && r >= rounds / 4; ++i) samples[i].push_back(times[i]);
    }
    std::vector<double> medians;
    for (std::vector<double>& times : samples) {
      std::ranges::sort(times);
      medians.push_back((times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2);
    }
    return medians;
  }

 private:
  /// Runs on the stream, and holds it until the host has enqueued the round behind it, so that the
  /// events do not time launch overhead. It gives up if the host is itself waiting for the stream.
  static void hold_stream(void* released) {
    const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(20);
    while (!*static_cast<std::atomic<bool>*>(released) && Clock::now() < deadline)
      std::this_thread::yield();
  }

  /// Times one batch of each contender, starting with number `first`.
  std::vector<double> round(const std::vector<Contender>& contenders, const std::vector<int>& runs,
                            size_t first) {
    const size_t count = contenders.size();
    while (events_.size() <= count) driver_.call("cuEventCreate", &events_.emplace_back(), 0U);
    released_ = false;
    driver_.call("cuLaunchHostFunc", stream_, &hold_stream, static_cast<void*>(&released_));
    contenders[first % count](turn_++);  // Not timed: it pays for the start from idle.
    driver_.call("cuEventRecord", events_[0], stream_);
    for (size_t place = 0; place < count; ++place) {
      const size_t i = (first + place) % count;
      for (int run = 0; run < runs[i]; ++run) contenders[i](turn_++);
      driver_.call("cuEventRecord", events_[place + 1], stream_);
    }
    released_ = true;
    driver_.call("cuEventSynchronize", events_[count]);

    std::vector<double> seconds(count);
    for (size_t place = 0; place < count; ++place) {
      const size_t i = (first + place) % count;
      float milliseconds = 0;
      driver_.call("cuEventElapsedTime", &milliseconds, events_[place], events_[place + 1]);
      seconds[i] = milliseconds * 1e-3 / runs[i];
    }
    return seconds;
  }

  LibraryHandle driver_{{"libcuda.so.1"}, explain_driver_status};
  void* stream_ = nullptr;
  int l2_bytes_ = 0;
  std::vector<void*> events_;
  std::atomic<bool> released_ = true;
  size_t turn_ = 0;
};

}  // namespace

std::unique_ptr<Rig> make_rig(Device& device) {
  if (device.is_simulator()) return std::make_unique<SimulatorRig>(device);
  return std::make_unique<GpuRig>(device);
}

}  // namespace kiln::bench
