#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "runtime/device.h"
#include "tools/kiln/bench/library_handle.h"

namespace kiln::bench {

/// Enqueues one run of an operation on the default stream. `turn` never repeats, so an operation
/// that picks its buffers by it does not find them in L2.
using Contender = std::function<void(size_t turn)>;

/// A device, with what measuring needs beyond launches.
class Rig {
 public:
  explicit Rig(Device& device);

  Device& device() const { return device_; }
  size_t l2_bytes() const;
  /// Ordered on the default stream.
  void copy(void* destination, const void* source, size_t bytes);
  /// Each contender's median seconds a run. On the simulator, that is the host's time for one.
  std::vector<double> race(const std::vector<Contender>& contenders, double seconds);

 private:
  Device& device_;
  std::optional<LibraryHandle> driver_;
  size_t turn_ = 0;
};

}  // namespace kiln::bench
