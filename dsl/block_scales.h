#pragma once

#include "tensor_memory.h"

namespace kiln {

/// Elements of this format that one scale covers, and that 16 bytes hold.
KILN_API int scale_group(BlockFormat format);
KILN_API int elements_in_16_bytes(BlockFormat format);

/// A sum of products of block-scaled operands, for the role that declares it. It uses the target's
/// block-scaled tensor cores, or else widens the operands to bf16, which is exact within its range.
class KILN_API ScaledSum {
 public:
  /// f32 zeros. The extents are multiples of 128, and the role has 4 or 8 warps.
  ScaledSum(const Shape& shape, BlockFormat format, Location where = Location::current());

  /// Adds a b', for shared u8 tensors a[M,K] and b[N,K], with K a multiple of 128 bytes. Each has a
  /// tile of scales, with a byte for each group of a row. The tensors are free when it returns.
  void add(const Tensor& a, const Tensor& a_scales, const Tensor& b, const Tensor& b_scales,
           Location where = Location::current());
  Value result(Location where = Location::current()) const;

 private:
  void add_in_tensor_memory(const Tensor& a, const Tensor& a_scales, const Tensor& b,
                            const Tensor& b_scales);

  Shape shape_;
  BlockFormat format_;
  std::optional<Var> in_registers_;
  std::optional<TensorMemory> in_tensor_memory_;
  std::optional<Barriers> done_;
};

}  // namespace kiln
