#pragma once

#include "compiler/ir/dialect.h"

namespace kiln::ir {

/// Lets a launch that is made of these two roles start while the one before it ends, and the next
/// one likewise, unless its author has said how it is ordered. Each role waits as late as it can.
void overlap_launches(LaunchOp launch, RoleOp consumer, RoleOp producer);

}  // namespace kiln::ir
