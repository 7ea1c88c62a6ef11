#include "runtime/device.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "runtime/internal/text.h"

namespace kiln {
namespace {
std::atomic<uint64_t> devices_made = 0;
}

Device::Device() : serial_(++devices_made) {}

void Device::copy(void* destination, const void* source, size_t bytes) {
  std::vector<std::byte> staged(bytes);
  download(staged.data(), source, bytes);
  upload(destination, staged.data(), bytes);
}

double Device::time(const std::function<void()>&, int) {
  detail::refuse(name(), " cannot time its work");
}

void Device::fork(void* stream, std::span<void*> sides) {
  std::fill(sides.begin(), sides.end(), stream);
}

}  // namespace kiln
