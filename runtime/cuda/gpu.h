#pragma once

#include "runtime/device.h"

namespace kiln::cuda {

/// The GPU of this thread's context, or GPU `fallback` if it has none.
Device& current_gpu(int fallback);

}  // namespace kiln::cuda
