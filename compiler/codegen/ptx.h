#pragma once

#include <string>

#include "compiler/ir/dialect.h"
#include "compiler/targets/target.h"

namespace llvm {
class Module;
}

namespace kiln::ir {

/// Rewrites a module of outlined kernels in the LLVM dialect alone, with line information.
void convert_to_llvm(ModuleOp module);
/// Translates such a module, optimises it briefly, and runs LLVM's NVPTX back end.
std::string emit_ptx(ModuleOp module, const Target& target);
/// Links in the libdevice functions that `module` calls. Returns whether there were any.
bool link_libdevice(llvm::Module& module);
/// Reorders long arithmetic, so that each value is made just before its use.
void shorten_live_ranges(llvm::Module& module);
/// Keeps the time that the back ends take in step with the length of the code.
void limit_time_on_long_code(llvm::Module& module);

}  // namespace kiln::ir
