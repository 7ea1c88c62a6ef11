#pragma once

#include <span>
#include <string>

#include "kernel.h"

namespace kiln {

/// Lets one extent of an example call's tensor be anything from `least` up to the example's.
/// Extents that have the same range are equal in every call, and others vary on their own.
struct SizeRange {
  std::string parameter;
  int axis = 0;
  int64_t least = 1;
};

/// Compiles and loads, on all cores, what the calls in `ranges` need, so that none of them does.
/// `largest` has no outputs. Ranges span at most 2^20 calls, and take at most 256 variants.
KILN_API void prepare(const Kernel& kernel, Device& device, const Call& largest,
                      std::span<const SizeRange> ranges);

}  // namespace kiln
