#pragma once

#include "runtime/sim/machine/memory.h"

namespace kiln::sim {

/// The barrier at an address, or null if none is initialized there. In that case the warp should
/// block, since an init that comes later races with this use, and one that never comes is reported.
Mbarrier* find_mbarrier(Warp& warp, const Instruction& in, Lanes lanes, Space space, Word address);

/// Begins a copy of `bytes` that will signal `barrier`, and returns the stamp for its accesses.
Stamp begin_copy(Warp& warp, const Instruction& in, int lane, Mbarrier& barrier, uint32_t bytes);

/// Has `barrier` get one arrival when the operations up to `stamp` have ended.
void arrive_after(Warp& warp, const Instruction& in, const Stamp& stamp, Mbarrier& barrier);

/// cp.async.mbarrier.arrive.
Step arrive_after_copies(Warp& warp, const Instruction& in, Lanes lanes);

}  // namespace kiln::sim
