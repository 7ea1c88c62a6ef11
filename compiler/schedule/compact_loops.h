#pragma once

#include "compiler/ir/dialect.h"

namespace kiln::ir {

/// Lets loops whose chained products are all under one condition skip the other iterations.
void compact_loops(LaunchOp launch);
/// Takes the search for the next iteration out of a consumer that needs only their count.
void drop_unused_searches(RoleOp role);

}  // namespace kiln::ir
