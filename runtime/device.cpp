#include "kiln/runtime/device.h"

#include <algorithm>
#include <atomic>

namespace kiln {
namespace {
std::atomic<uint64_t> devices_made = 0;
}

Device::Device() : serial_(++devices_made) {}

void Device::fork(void* stream, std::span<void*> sides) {
  std::fill(sides.begin(), sides.end(), stream);
}

}  // namespace kiln
