#pragma once

#include "runtime/cuda/driver.h"

namespace kiln::cuda {

/// The driver reuses handles, and a green context may share its id with the primary one, so it
/// takes both to tell contexts apart.
struct Context {
  Handle handle = nullptr;
  uint64_t id = 0;

  bool operator==(const Context&) const = default;
};

/// The context that runs the work of `stream`: for a default stream, the thread's. It may be null.
Context context_of(Handle stream);

/// How many SMs of GPU `ordinal` the context may use; 0 if it is another GPU's.
int sm_count_of(Handle context, int ordinal);

/// Makes a context of one GPU current: `wanted`, or else the caller's own if that is on the GPU. A
/// thread with none is given the primary context for good, as the CUDA runtime would do.
class ContextScope {
 public:
  explicit ContextScope(int ordinal, Handle wanted = nullptr);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    Handle popped = nullptr;
    if (pushed_) api_.pop_context(&popped);
  }

  const Driver* operator->() const { return &api_; }
  const Driver& operator*() const { return api_; }

 private:
  const Driver& api_;
  bool pushed_ = false;
};

/// Lets this thread load and create things while some stream is being captured.
class OutsideCapture {
 public:
  explicit OutsideCapture(const Driver& api) : api_(api) { api_.exchange_capture_mode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { api_.exchange_capture_mode(&mode_); }

 private:
  const Driver& api_;
  int mode_ = 2;  // Relaxed.
};

}  // namespace kiln::cuda
