#pragma once

#include <span>

#include "runtime/cuda/driver.h"

// Streams for side-by-side launches. Each thread has its own, so that no lock is needed. Both
// functions work during graph capture, and need the stream's context to be current.
namespace kiln::cuda {

void fork_streams(Handle stream, std::span<Handle> sides);
void join_streams(Handle stream, std::span<const Handle> sides);

}  // namespace kiln::cuda
