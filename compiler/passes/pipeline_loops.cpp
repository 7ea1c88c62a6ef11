#include "kiln/compiler/passes/passes.h"
namespace kiln::ir {
void pipeline_loops(LaunchOp) {}
}  // namespace kiln::ir
