#pragma once

#include "kiln/kernels/common.h"

// Statistics of rows, each in one pass, as [rows, 1] in the arithmetic type.
namespace kiln::kernels {

/// A row's softmax is exp(x - top) / total.
struct Normalizer {
  Value top, total;
};
/// It loads `x` with a padding of -infinity.
Normalizer normalizer_of(Rows& rows, const Tensor& x);

struct Moments {
  Value mean, variance;
};
Moments moments_of(Rows& rows, const Tensor& x);

}  // namespace kiln::kernels
