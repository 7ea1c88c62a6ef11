#pragma once

#include "tensor.h"

// Global memory by address.
namespace kiln {

/// The global tensor at an address, such as one loaded from a list of tensors. Strides count
/// elements. The runtime cannot check it, and the compiler takes it to overlap no argument.
KILN_API Tensor tensor_at(const Operand& address, DType type, const Values& shape,
                          const Values& strides);

/// A hint: starts moving a tile or window of a global tensor into L2, for a later load. It does
/// nothing unless the last axis has stride 1 and the target has TMA.
KILN_API void prefetch(const Tensor& tile, Location where = Location::current());

}  // namespace kiln
