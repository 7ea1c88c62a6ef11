#pragma once

#include "compiler/analysis/access.h"
#include "compiler/ir/distribution.h"

// Which layouts suit accesses to memory.
namespace kiln::ir {

/// The best layout for a tile that `accesses` load or store, of which the first counts most.
ThreadsAttr preferred_layout(MLIRContext* context, ArrayRef<int64_t> shape, int threads,
                             ArrayRef<Operation*> accesses);
/// For a loaded tile that shared memory will transpose: at most eight lanes take each row, since
/// padding gives only so many runs banks of their own.
ThreadsAttr for_transposing(ThreadsAttr preferred, Operation* load);
/// Whether an access in this layout is cheaper than a conversion to its preferred one.
bool is_good_enough(Operation* access, ThreadsAttr layout);

}  // namespace kiln::ir
