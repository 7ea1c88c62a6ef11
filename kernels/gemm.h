#pragma once

#include "../dsl/kiln.h"

namespace kiln::kernels {

/// Launches the products of a[batches, M, K] and b[batches, K, N], which have any strides, as
/// `input`: their own type, or tf32 for f32.
/// `mixes_columns` is as in `TilingOptions`.
KILN_API void gemm(Tensor a, Tensor b, DType input, const Epilogue& epilogue,
                   bool mixes_columns = false);

}  // namespace kiln::kernels
