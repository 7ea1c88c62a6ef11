#pragma once

#include <span>

#include "dsl/tiling.h"

namespace kiln::detail {

/// A row of an operand's tile is as wide as the widest swizzle, and as a line of L2.
inline constexpr int line_bytes = 128;

/// Whether tensor cores multiply it so fast that a step must be a whole line.
inline bool is_narrow(DType input) {
  return input == tf32 || size_of(input) == 1 || (size_of(input) == 2 && is_float(input));
}

/// As many as fit beside an epilogue's buffers.
int count_stages(const Tiling& tiling, const Workload& load);

// The variant gets guards for what these two choose.

/// With its width settled, for a product of `n` columns.
Tiling fit(const TilingChoice& choice, const Value& n);
/// The place of the candidate that should be fastest.
size_t choose_fastest(std::span<const TilingChoice> candidates, const Workload& load);

}  // namespace kiln::detail
