#pragma once

#include <string>

#include "runtime/plan.h"

namespace kiln::detail {

/// Fills in the cubin, the resources and the warnings, from the variant's PTX and target. The PTX's
/// version is raised if its instructions need that.
/// If `thrifty`, the assembler leaves out the optimisations that cost the most registers.
void assemble(Variant& variant, bool thrifty = false);

}  // namespace kiln::detail
