#pragma once

#include "dsl/schedule.h"

namespace kiln::detail {

/// Each tile of every block of the cluster, stacked along a new first axis in the order of ranks.
Values gather_over_cluster(const Values& tiles);

/// In shared memory, for instructions that complete on an mbarrier.
Value address_of_first(const Barriers& barriers);

}  // namespace kiln::detail
