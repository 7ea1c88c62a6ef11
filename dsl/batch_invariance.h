#pragma once

#include "../runtime/api.h"

namespace kiln {

/// Whether the caller wants each row's bits not to depend on the other rows of the call, or on how
/// many there are. A kernel that asks must then order its sums by nothing but a row's own sizes.
/// It is the configuration's `batch_invariant`, or else `KILN_BATCH_INVARIANT`; the tuner leaves
/// it.
KILN_API bool batch_invariant();

}  // namespace kiln
