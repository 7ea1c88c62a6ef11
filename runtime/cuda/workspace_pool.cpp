#include "runtime/cuda/workspace_pool.h"

#include "runtime/cuda/context.h"
#include "runtime/internal/text.h"

namespace kiln::cuda {

void* WorkspacePool::allocate(const Driver& api, Handle stream, size_t bytes) {
  constexpr const char* doing = "allocating workspace";
  if (!created_.load(std::memory_order_acquire)) create(api);
  void* memory = nullptr;
  if (pool_ != nullptr) {
    check(api.allocate_async(&memory, bytes, pool_, stream), doing);
    return memory;
  }
  int capturing = 0;
  uint64_t capture = 0;
  check(api.capture_info(stream, &capturing, &capture, nullptr, nullptr, nullptr), doing);
  if (capturing != 0) {
    detail::refuse("GPU ", ordinal_, " has no memory pools, so a graph cannot allocate workspace",
                   "\n  pass the call its workspace");
  }
  const OutsideCapture relaxed(api);
  check(api.allocate(&memory, bytes), doing);
  return memory;
}

void WorkspacePool::release(const Driver& api, Handle stream, void* memory) const {
  if (pool_ != nullptr) {
    api.release_async(memory, stream);
    return;
  }
  const OutsideCapture relaxed(api);
  api.synchronize_stream(stream);
  api.release(memory);
}

void WorkspacePool::create(const Driver& api) {
  constexpr const char* doing = "making a memory pool";
  const std::lock_guard lock(mutex_);
  if (created_) return;
  const OutsideCapture relaxed(api);
  int has_pools = 1;
  api.device_attribute(&has_pools, DeviceAttribute::memory_pools, ordinal_);
  const PoolProperties properties{.device = ordinal_};
  if (const Result result = has_pools != 0 ? api.create_pool(&pool_, &properties) : not_supported;
      result != not_supported) {
    check(result, doing);
    // Freed workspace is kept up to this size, since asking the system again takes a millisecond.
    uint64_t kept_bytes = uint64_t{256} << 20;
    constexpr int release_threshold = 4;
    check(api.set_pool_attribute(pool_, release_threshold, &kept_bytes), doing);
  }
  created_.store(true, std::memory_order_release);
}

}  // namespace kiln::cuda
