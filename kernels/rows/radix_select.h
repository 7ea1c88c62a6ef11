#pragma once

#include "kernels/common.h"

namespace kiln::kernels::detail {

/// Unsigned integers in the order of `x`, with no more bits than it has. Both zeros have one key,
/// and all NaNs the greatest.
Value radix_key(const Value& x);

/// A sequence that is read in chunks, once for each pass, by a block or by a cluster.
struct Candidates {
  /// Of a chunk, in a launch that names its warps.
  static int64_t width() { return int64_t{256} * current_role().warps; }

  /// Elements, what to call them, and whether they count: [width] tiles.
  struct Chunk {
    Value elements, indices, is_valid;
  };

  DType type;
  Value chunks;
  std::function<Chunk(const Value& number)> chunk;
};

/// Stores the indices of the k greatest candidates to `chosen`, in the order of the sequence. Of
/// equal ones it takes the earlier.
void radix_select(const Candidates& candidates, int k, const Tensor& chosen);

}  // namespace kiln::kernels::detail
