// Tiles are lowered an operation at a time, so a long formula keeps every element's intermediate
// values alive at once. ptxas undoes that only within limits, and spills the rest. Where it saves
// many registers, each result is finished before the next is begun.
//
//   a0 = f(x0); a1 = f(x1); b0 = g(a0); b1 = g(a1)   =>   a0 = f(x0); b0 = g(a0); a1 = f(x1); ...

#include "compiler/codegen/ptx.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/Module.h"

namespace kiln::ir {

namespace {

/// Half of a thread's registers. For less, the order that the passes chose is kept.
constexpr int64_t least_saving = 128;

/// Neighbouring instructions that only compute, and so can be in any order that their operands
/// allow.
using Run = llvm::SetVector<llvm::Instruction*>;

bool only_computes(const llvm::Instruction& instruction) {
  const auto* call = dyn_cast<llvm::CallBase>(&instruction);
  return !instruction.mayHaveSideEffects() && !instruction.mayReadFromMemory() &&
         !instruction.isTerminator() && !isa<llvm::PHINode, llvm::AllocaInst>(instruction) &&
         !(call && call->isConvergent());
}

bool is_used_after(const Run& run, llvm::Instruction* instruction) {
  return llvm::any_of(instruction->users(), [&](llvm::User* user) {
    return !run.contains(cast<llvm::Instruction>(user));
  });
}

/// The most words of the run's own values that are alive at once.
int64_t peak_of(const Run& run) {
  llvm::DenseSet<llvm::Instruction*> alive;
  int64_t words = 0, peak = 0;
  const auto words_of = [](llvm::Instruction* value) {
    return static_cast<int64_t>(value->getDataLayout().getTypeSizeInBits(value->getType()) + 31) /
           32;
  };
  for (llvm::Instruction* instruction : run)
    if (is_used_after(run, instruction)) alive.insert(instruction), words += words_of(instruction);
  for (llvm::Instruction* instruction : llvm::reverse(run)) {
    peak = std::max(peak, words);
    if (alive.erase(instruction)) words -= words_of(instruction);
    for (llvm::Value* operand : instruction->operands())
      if (auto* source = dyn_cast<llvm::Instruction>(operand);
          run.contains(source) && alive.insert(source).second)
        words += words_of(source);
  }
  return peak;
}

Run depth_first(const Run& run) {
  Run ordered;
  for (llvm::Instruction* result : run) {
    if (!result->use_empty() && !is_used_after(run, result)) continue;
    for (SmallVector<llvm::Instruction*> path{result}; !path.empty();) {
      const auto* missing = llvm::find_if(path.back()->operands(), [&](llvm::Value* operand) {
        auto* source = dyn_cast<llvm::Instruction>(operand);
        return run.contains(source) && !ordered.contains(source);
      });
      if (missing == path.back()->op_end())
        ordered.insert(path.pop_back_val());
      else
        path.push_back(cast<llvm::Instruction>(missing->get()));
    }
  }
  return ordered;
}

void reorder(const Run& run, llvm::Instruction& next) {
  if (std::ssize(run) < least_saving) return;
  const Run ordered = depth_first(run);
  if (peak_of(run) - peak_of(ordered) < least_saving) return;
  for (llvm::Instruction* instruction : ordered) instruction->moveBefore(next.getIterator());
}

}  // namespace

void shorten_live_ranges(llvm::Module& module) {
  for (llvm::Function& function : module)
    for (llvm::BasicBlock& block : function) {
      Run run;
      for (llvm::Instruction& instruction : block) {
        if (only_computes(instruction)) {
          run.insert(&instruction);
          continue;
        }
        reorder(run, instruction);
        run = {};
      }
    }
}

}  // namespace kiln::ir
