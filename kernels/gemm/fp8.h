#pragma once

#include "kernels/gemm/product.h"

namespace kiln::kernels {

/// The product of fp8 operands a[M, K] and b[groups, K, N], each times its scales.
class ScaledProduct {
 public:
  /// The side of a block that shares a scale, and how much of K is summed between promotions to
  /// f32.
  static constexpr int64_t block_side = 128;

  /// Checks the operands, and launches any copies that they need. `b_scale` has b's three axes.
  ScaledProduct(const Tensor& a, const Tensor& b, const Tensor& a_scale, const Tensor& b_scale,
                DType result, bool fast_accumulation);

  Tilings tilings() const;
  /// Whether some scales meet the finished sum, and not each step.
  bool has_late_scales() const { return !left_.varies_along_k || !right_.varies_along_k; }
  /// Reads the scales of a's rows from this matrix instead.
  void move_row_scales(const Tensor& scales) { left_.scales = scales.expand_dims(0); }
  /// The tile that starts at `row`, and is number `j` along N, over some steps along K. Its scales
  /// start at `scale_row`.
  Value tile(const Tiling& tiling, const Value& group, const Value& row, const Value& scale_row,
             const Value& j, const Value& first_step, const Value& end_step, Cache of_b) const;

 private:
  /// Those of an operand that is seen as [groups, lines, K].
  struct Scales {
    Scales(const Tensor& given, const Tensor& operand);
    bool is_single() const { return !varies_along_k && lines_for_each == 0; }
    /// For `count` lines from `first`: a scalar or a [count, 1] tile.
    Value at(const Value& group, const Value& first, int64_t count, const Value& step) const;

    Tensor scales;
    bool varies_along_k;
    int64_t lines_for_each;  ///< 0 for all.
  };

  Scales left_, right_;
  Tensor a_, b_;
  bool promotes_;
};

}  // namespace kiln::kernels
