#pragma once

#include "compiler/analysis/access.h"
#include "llvm/ADT/IntEqClasses.h"

namespace kiln::ir {

/// Parts accesses into classes that share no element, in any block and any iteration. On each axis
/// it finds bounds that follow from the call's sizes. So in a loop over `k` below `n`, the tiles
/// `k` and `n + k` of one tensor are apart, and so are its slices `[0, n)` and `[n, 2 n)`.
///
/// Only for an argument that the call writes, whose elements all have addresses of their own.
llvm::IntEqClasses part_by_range(LaunchOp launch, ArrayRef<Access> accesses);

}  // namespace kiln::ir
