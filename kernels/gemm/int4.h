#pragma once

#include "dsl/kiln.h"

namespace kiln::kernels {

/// Weights that `quantize_int4` has packed, as [matrices, N, K]. The integers are exact as 16-bit
/// floats, so a group's scale is applied to its accumulator and not to each weight.
class Int4Weights {
 public:
  /// Checks them against x[M, K].
  Int4Weights(const Tensor& x, const Tensor& packed, const Tensor& scales,
              const std::optional<Tensor>& zeros, int group_size);

  /// Tiles of the transposed result: the weights are the first operand, which may be in registers.
  Tiling tiling(const Value& tokens) const;
  /// Tile `i` of a matrix times the tokens from `token` on, over some steps along K.
  Value product(const Tiling& tiling, const Tensor& x, const Value& matrix, const Value& i,
                const Value& token, const Value& first_step, const Value& end_step) const;

 private:
  Tensor packed_, scales_;
  std::optional<Tensor> zeros_;
  int group_size_;
};

}  // namespace kiln::kernels
