#pragma once

#include "compiler/analysis/liveness.h"

namespace kiln::ir {

/// A range of shared memory, in bytes, or of tensor memory, in columns.
struct Allocation {
  Operation* op = nullptr;  ///< It has a `name`, and gets the `offset`.
  int64_t size = 0, alignment = 8;
  int first = 0, last = std::numeric_limits<int>::max();  ///< Its lifetime, in program order.
  RoleOp owner;
  int64_t offset = 0;
};

/// Gives each its lowest free offset, the largest first, and returns the size of them all. With
/// `overlay`, those of one role whose lifetimes are apart may share space.
int64_t place_first_fit(MutableArrayRef<Allocation> allocations, bool overlay);

/// Lines that list the largest, for an error.
std::string describe(ArrayRef<Allocation> allocations, StringRef unit);

}  // namespace kiln::ir
