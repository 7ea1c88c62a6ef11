#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/device.h"

namespace kiln::bench {

/// Enqueues one run of an operation on the rig's stream. `turn` never repeats, so an operation
/// that picks its buffers by it does not find them in L2.
using Contender = std::function<void(size_t turn)>;

/// A device, with what measuring needs beyond launches.
class Rig {
 public:
  explicit Rig(Device& device) : device_(device) {}
  virtual ~Rig() = default;

  Device& device() const { return device_; }
  virtual void* stream() const = 0;
  virtual size_t l2_bytes() const = 0;
  /// Ordered on the stream.
  virtual void copy(void* destination, const void* source, size_t bytes) = 0;
  /// Each contender's median seconds a run, over alternating rounds that last about `seconds`.
  virtual std::vector<double> race(const std::vector<Contender>& contenders, double seconds) = 0;

 private:
  Device& device_;
};

/// On the simulator, times are the host's clock over one run.
std::unique_ptr<Rig> make_rig(Device& device);

}  // namespace kiln::bench
