#pragma once

#include "kiln/kiln.h"

namespace kiln::kernels {

/// Launches the products of a[batches, M, K] and b[batches, K, N], which have any strides, as
/// `input`: their own type, or tf32 for f32.
KILN_API void gemm(Tensor a, Tensor b, DType input, const Epilogue& epilogue);

}  // namespace kiln::kernels
