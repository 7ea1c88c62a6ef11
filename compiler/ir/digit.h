#pragma once

#include <cstdint>

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/SmallVector.h"

namespace kiln::ir {

/// A leaf of a layout whose stride is along one axis, which CuTe writes as `extent:step@axis`.
struct Digit {
  static constexpr int nowhere = -1;

  int64_t extent = 1;
  int axis = nowhere;
  int64_t step = 0;

  bool operator==(const Digit&) const = default;
};

inline llvm::hash_code hash_value(const Digit& digit) {
  return llvm::hash_combine(digit.extent, digit.axis, digit.step);
}

using Digits = llvm::SmallVector<Digit, 6>;
/// Extents or coordinates, one for each axis.
using Point = llvm::SmallVector<int64_t, 4>;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
inline int64_t product(llvm::ArrayRef<int64_t> extents) {
  int64_t result = 1;
  for (int64_t extent : extents) result *= extent;
  return result;
}

}  // namespace kiln::ir
