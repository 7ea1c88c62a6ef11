#pragma once

#include "dsl/kiln.h"

namespace kiln::kernels {

/// c[M,N] is a[M,K] times the transpose of b[N,K], by block-scaled products in tensor memory. The
/// operands and their scales are bytes, with K innermost.
void multiply_in_pairs(BlockFormat format, const Tensor& a, const Tensor& a_scales, const Tensor& b,
                       const Tensor& b_scales, const Tensor& c);

}  // namespace kiln::kernels
