#pragma once

#include <string>

#include "runtime/plan.h"

namespace kiln::detail {

/// Fills in the cubin, the resources and the warnings, from the variant's PTX and target. The PTX's
/// version is raised if its instructions need that.
KILN_API void assemble(Variant& variant);
/// Such as "13.0".
KILN_API std::string assembler_version();

}  // namespace kiln::detail
