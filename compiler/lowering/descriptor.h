#pragma once

#include "compiler/lowering/addresses.h"

namespace kiln::ir {

/// An operand in shared memory, as the descriptors of wgmma and tcgen05 see it.
class Descriptor {
 public:
  /// `depth` is the window's axis that is K; this warpgroup's part starts at `start` on the other.
  Descriptor(Lowering& at, Operation* op, Value window, int depth, Value start);

  /// Sets the 64-bit register `name` for the atom at (x, k), from `low` in operand `operand`.
  std::string text(const char* name, size_t operand, int64_t x, int64_t k) const;

  Value low;
  uint32_t high = 0;
  bool transposed = false;

 private:
  Access access_;
  Storage storage_;
  int k_axis_, x_axis_;
  int64_t k_origin_ = 0;
};

}  // namespace kiln::ir
