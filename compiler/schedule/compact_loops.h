#pragma once

#include "compiler/ir/dialect.h"

namespace kiln::ir {

/// Lets loops whose chained products are all under one condition skip the other iterations.
void compact_loops(LaunchOp launch);

}  // namespace kiln::ir
