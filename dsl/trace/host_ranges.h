#pragma once

#include "kiln/compiler/ir/dialect.h"

namespace kiln::detail {

/// Extents, strides and element counts below this get 32-bit indices. It leaves room to step past
/// the end of an axis without overflow.
inline constexpr int64_t small_limit = (int64_t{1} << 31) - (int64_t{1} << 24);

/// Bounds on the values of a host program, as its 64-bit arithmetic gives them for any call.
class HostRanges {
 public:
  struct Range {
    int64_t low = INT64_MIN, high = INT64_MAX;

    bool fits_32_bits() const { return low >= INT32_MIN && high <= INT32_MAX; }
  };

  /// A value of the device's may be anything that its type holds.
  Range of(mlir::Value value, bool on_host = true);

 private:
  Range derive(mlir::Operation* op);

  llvm::DenseMap<mlir::Value, Range> known_;
};

}  // namespace kiln::detail
