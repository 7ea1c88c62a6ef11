#pragma once

#include <string>

#include "runtime/plan.h"

namespace kiln::detail {

/// Fills in the cubin, the resources and the warnings, from the variant's PTX and target. The PTX's
/// version is raised if its instructions need that.
void assemble(Variant& variant);

}  // namespace kiln::detail
