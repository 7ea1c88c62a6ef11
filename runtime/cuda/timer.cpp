#include "runtime/cuda/timer.h"

#include <chrono>
#include <future>
#include <memory>

namespace kiln::cuda {
namespace {

constexpr const char* doing = "timing a kernel";

struct Event {
  explicit Event(const Driver& api) : api(api) { check(api.create_event(&handle, 0), doing); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { api.destroy_event(handle); }

  const Driver& api;
  Handle handle = nullptr;
};

/// Runs on the stream. It gives up if the host is itself waiting for the stream.
void wait_until_enqueued(void* signal) {
  const std::unique_ptr<std::future<void>> enqueued(static_cast<std::future<void>*>(signal));
  enqueued->wait_for(std::chrono::milliseconds(20));
}

}  // namespace

double time_on_default_stream(const Driver& api, const std::function<void()>& launch, int runs) {
  const Event start(api), stop(api);
  // The stream is held until the whole batch is behind it, so that the host's pace is not timed.
  std::promise<void> enqueued;
  auto signal = std::make_unique<std::future<void>>(enqueued.get_future());
  check(api.launch_host_function(nullptr, wait_until_enqueued, signal.get()), doing);
  std::ignore = signal.release();
  launch();  // It pays for the start from idle.
  check(api.record_event(start.handle, nullptr), doing);
  for (int run = 0; run < runs; ++run) launch();
  check(api.record_event(stop.handle, nullptr), doing);
  enqueued.set_value();
  check(api.synchronize_stream(nullptr), doing);
  float milliseconds = 0;
  check(api.elapsed_time(&milliseconds, start.handle, stop.handle), doing);
  return milliseconds * 1e-3 / runs;
}

}  // namespace kiln::cuda
