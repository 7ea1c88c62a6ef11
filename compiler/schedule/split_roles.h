#pragma once

#include "compiler/ir/dialect.h"

// The marks of `in_role`. Where several roles multiply, `split-roles` leaves them for
// `pipeline-loops`, whose one producer then loads each operand once for all the roles.
namespace kiln::ir {

/// How many roles the marks that are left in `launch` ask for; 1 if there are none.
int count_marked_roles(LaunchOp launch);
/// Replaces `body` by those roles, each with its warps and registers.
void follow_marks(RoleOp body);
/// Likewise for all the code of a launch.
void follow_marks(LaunchOp launch);

}  // namespace kiln::ir
