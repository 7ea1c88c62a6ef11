#pragma once

#include "core/tensor.h"

// Asynchronous copies need rows that start on 16-byte boundaries. Other tiles go through the
// producer's registers, which is several times slower.
namespace kiln {

/// A workspace whose rows are padded to suit asynchronous copies.
KILN_API Tensor aligned_workspace(Values shape, DType type, Location where = Location::current());
/// In the host program: `matrix` if it suits asynchronous copies, or else a copy that does, which
/// a launch makes. Leading axes are a batch.
KILN_API Tensor aligned(const Tensor& matrix, Location where = Location::current());

}  // namespace kiln
