#pragma once

#include <memory>
#include <string>

#include "compiler/ir/dialect.h"
#include "runtime/plan.h"

namespace kiln::ir {

/// A context with the dialects that programs use. It runs nothing on other threads.
std::unique_ptr<MLIRContext> make_context();

/// As text that `kiln-opt` parses, with locations.
std::string to_text(ModuleOp module);

/// Compiles a module that holds one program, and uses it up. The plan's signature is left empty.
/// With `checked`, the IR is verified after each pass.
kiln::detail::Variant compile(ModuleOp module, bool checked);

}  // namespace kiln::ir
