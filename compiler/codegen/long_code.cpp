// LLVM's back end and ptxas both take time that grows with the square of a basic block's length. So
// a very long block is cut up, by loops that never repeat, which neither of them can know.

#include "compiler/codegen/ptx.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/OptBisect.h"

namespace kiln::ir {

namespace {

/// Says whether there was any.
bool cut_long_blocks(llvm::Function& function) {
  constexpr size_t longest = 6000, piece = 1500;
  llvm::IRBuilder<> builder(function.getContext());
  llvm::InlineAsm* never = llvm::InlineAsm::get(
      llvm::FunctionType::get(builder.getInt1Ty(), false),
      "{\n.reg .b32 blocks;\nmov.u32 blocks, %nctaid.x;\nsetp.eq.u32 $0, blocks, 0;\n}", "=b",
      true);
  bool any = false;
  for (llvm::BasicBlock* block : llvm::to_vector(llvm::make_pointer_range(function))) {
    const auto rest = llvm::to_vector(llvm::make_pointer_range(
        llvm::make_range(block->getFirstNonPHIOrDbgOrAlloca(), block->end())));
    if (rest.size() <= longest) continue;
    any = true;
    // From the end, since a cut moves all that follows it.
    for (size_t cut = rest.size() - piece; cut > piece; cut -= piece) {
      llvm::BasicBlock* after = block->splitBasicBlock(rest[cut]);
      llvm::BasicBlock* loop = block->splitBasicBlock(block->getTerminator());
      loop->getTerminator()->eraseFromParent();
      builder.SetInsertPoint(loop);
      builder.CreateCondBr(builder.CreateCall(never), loop, after);
    }
  }
  return any;
}

/// Strength reduction compares each address with all before it, in whichever block.
class WithoutStrengthReduction : public llvm::OptPassGate {
  bool isEnabled() const override { return true; }
  bool shouldRunPass(StringRef pass, StringRef) const override { return pass != "slsr"; }
};

}  // namespace

void limit_time_on_long_code(llvm::Module& module) {
  static WithoutStrengthReduction gate;
  for (llvm::Function& function : module)
    if (cut_long_blocks(function)) module.getContext().setOptPassGate(gate);
}

}  // namespace kiln::ir
