#pragma once

#include "dsl/core/value.h"

namespace kiln::detail {

/// Each tile of every block of the cluster, stacked along a new first axis in the order of ranks.
Values gather_over_cluster(const Values& tiles);

}  // namespace kiln::detail
