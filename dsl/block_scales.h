#pragma once

#include "tensor_memory.h"

namespace kiln {

/// Elements of this format that one scale covers, and that 16 bytes hold.
KILN_API int scale_group(BlockFormat format);
KILN_API int elements_in_16_bytes(BlockFormat format);

/// A sum of products of block-scaled operands, which the compiler schedules like any `mma`. It uses
/// the target's block-scaled tensor cores, or else widens the operands to bf16, which is exact
/// within its range.
class KILN_API ScaledSum {
 public:
  /// f32 zeros. The extents are multiples of 128.
  ScaledSum(const Shape& shape, BlockFormat format, Location where = Location::current());

  /// Adds a b', for u8 tiles a[M,K] and b[N,K] of global or shared tensors, with K a multiple of
  /// 128 bytes. Each has a tile of scales, with a byte for each group of a row.
  void add(const Tensor& a, const Tensor& a_scales, const Tensor& b, const Tensor& b_scales,
           Location where = Location::current());
  Value result() const { return sum_; }

 private:
  BlockFormat format_;
  Var sum_;
};

}  // namespace kiln
