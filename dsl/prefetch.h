#pragma once

#include "kiln/dsl/tensor.h"

namespace kiln {

/// A hint to bring a tile of a global matrix into L2. It does nothing unless the target has TMA,
/// and the tile is inside the edges and is one aligned run of memory.
KILN_API void prefetch(const Tensor& tile, Location where = Location::current());

}  // namespace kiln
