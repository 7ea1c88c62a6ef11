#pragma once

#include <atomic>
#include <mutex>

#include "runtime/cuda/driver.h"

namespace kiln::cuda {

/// One GPU's memory for workspace, ordered on streams. Where the GPU has no memory pools, as many
/// virtual ones have not, releasing waits for the stream. A context of the GPU must be current.
class WorkspacePool {
 public:
  explicit WorkspacePool(int ordinal) : ordinal_(ordinal) {}

  void* allocate(const Driver& api, Handle stream, size_t bytes);
  void release(const Driver& api, Handle stream, void* memory) const;

 private:
  void create(const Driver& api);

  int ordinal_;
  std::mutex mutex_;
  std::atomic<bool> created_ = false;
  Handle pool_ = nullptr;  // Kiln's own, so that the program's default pool keeps its settings.
};

}  // namespace kiln::cuda
