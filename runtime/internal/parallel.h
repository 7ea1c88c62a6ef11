#pragma once

#include <cstddef>
#include <functional>

#include "runtime/api.h"

namespace kiln::detail {

/// Runs `job(0)` to `job(count - 1)` on this process's cores. If jobs throw, it starts no more, and
/// throws what the lowest of them did.
KILN_API void in_parallel(size_t count, const std::function<void(size_t)>& job);

}  // namespace kiln::detail
