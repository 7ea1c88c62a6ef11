#include "runtime/cuda/context.h"

#include <algorithm>

namespace kiln::cuda {

Context context_of(Handle stream) {
  const Driver& api = driver();
  Context context;
  if (api.stream_context != nullptr && api.stream_context(stream, &context.handle) != success) {
    // Some drivers for CUDA 12 do not give a green stream's context that way.
    Handle green = nullptr;
    if (stream == nullptr || api.stream_green_context == nullptr ||
        api.stream_green_context(stream, &green) != success || green == nullptr ||
        api.context_of_green(&context.handle, green) != success)
      return {};
  }
  api.context_id(context.handle, &context.id);
  return context;
}

int sm_count_of(Handle context, int ordinal) {
  constexpr const char* doing = "counting a context's SMs";
  const ContextScope api(ordinal, context);
  const OutsideCapture relaxed(*api);
  int device = 0, count = 0, limited = 0;
  check(api->context_device(&device), doing);
  if (device != ordinal) return 0;
  // This counts the SMs of a MIG slice, and of an MPS client's share.
  check(api->device_attribute(&count, DeviceAttribute::sm_count, ordinal), doing);
  if (SmResource green{}; api->context_resource != nullptr &&
                          api->context_resource(context, &green, SmResource::type) == success &&
                          green.sm_count > 0)
    count = std::min<int>(count, green.sm_count);
  if (api->has_affinity != nullptr) api->has_affinity(&limited, SmAffinity::type, ordinal);
  if (SmAffinity own{};
      limited != 0 && api->context_affinity(&own, SmAffinity::type) == success && own.sm_count > 0)
    count = std::min<int>(count, own.sm_count);
  return count;
}

ContextScope::ContextScope(int ordinal, Handle wanted) : api_(driver()) {
  constexpr const char* doing = "choosing a context";
  if (wanted != nullptr) {
    check(api_.push_context(wanted), doing);
    pushed_ = true;
    return;
  }
  int current = -1;
  const Result result = api_.context_device(&current);
  if (result == success && current == ordinal) return;
  if (result != invalid_context) check(result, doing);
  // Retained each time and never released, so that it is alive even after a reset.
  Handle primary = nullptr;
  check(api_.retain_primary_context(&primary, ordinal), doing);
  check(result == success ? api_.push_context(primary) : api_.set_context(primary), doing);
  pushed_ = result == success;
}

}  // namespace kiln::cuda
