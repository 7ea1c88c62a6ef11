#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/plan.h"

// The compiler's workings, as text, for tools.
namespace kiln::detail {

KILN_API std::vector<std::string> pass_names();

/// Parses `ir`, runs the named passes on each launch, verifies the result and prints it. `name` is
/// the file that locations refer to.
KILN_API std::string run_passes(const std::string& ir, const std::string& name,
                                std::span<const std::string> passes, bool locations);

/// What the passes decide for the program `ir`, a line each, after the author's file and line.
KILN_API std::vector<std::string> explain_decisions(const std::string& ir);

/// One cubin with all of the variant's entries.
KILN_API std::string assemble_together(const Variant& variant);

}  // namespace kiln::detail
