#pragma once

#include <functional>

#include "runtime/cuda/driver.h"

namespace kiln::cuda {

/// `Device::time`, in the current context.
double time_on_default_stream(const Driver& api, const std::function<void()>& launch, int runs);

}  // namespace kiln::cuda
