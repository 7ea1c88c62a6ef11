#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/device.h"

namespace kiln::detail {

/// Each contender's median seconds a run, over alternating rounds that last about `seconds`. A
/// contender enqueues one run on the default stream. Tuning, profiling and `kiln bench` all time
/// so.
KILN_API std::vector<double> race(Device& device, std::span<const std::function<void()>> contenders,
                                  double seconds);

}  // namespace kiln::detail
