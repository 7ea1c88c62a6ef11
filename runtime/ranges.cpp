#include "runtime/ranges.h"

#include "runtime/internal/call_range.h"

namespace kiln {

void prepare(const Kernel& kernel, Device& device, const Call& largest,
             std::span<const SizeRange> ranges) {
  Device& partition = device.partition(nullptr);
  const detail::CallRange calls(kernel.table().interface(), largest, ranges);
  for (const detail::Executable* executable :
       calls.cover(kernel.table(), detail::Place::for_launch(partition)))
    executable->load(partition);
}

}  // namespace kiln
