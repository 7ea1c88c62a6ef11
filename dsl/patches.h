#pragma once

#include "core/tensor.h"

namespace kiln {

/// How a window slides along one axis.
struct Slide {
  int span = 1;  ///< From its first element to its last, both included.
  int step = 1;
  int before = 0, after = 0;  ///< How far it may reach past each edge; negative keeps it inside.

  /// How many places it takes along an axis of this extent.
  KILN_API Value count(const Operand& extent) const;
};

/// Some rows of a convolution's im2col matrix. For x[N, 1 to 3 spatial axes, C], the window's
/// places are numbered in row-major order, batch first. Where it can, TMA loads them.
class KILN_API Patches {
 public:
  /// The `rows` places from number `first` on.
  Patches(const Tensor& x, const std::vector<Slide>& slides, int64_t rows, const Operand& first);

  /// The [rows, channels] tile from `first_channel` on, at `offsets` into each window. An offset
  /// that is not in the window is clamped.
  Tensor tile(const Values& offsets, int64_t channels, const Operand& first_channel) const;

 private:
  Tensor x_;
  std::vector<Slide> slides_;
  Values indices_;
};

}  // namespace kiln
