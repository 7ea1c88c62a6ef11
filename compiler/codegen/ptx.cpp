#include "compiler/codegen/ptx.h"

#include <mutex>

#include "compiler/codegen/foreign_ptx.h"
#include "compiler/ir/facts.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "runtime/error.h"

namespace kiln::ir {

namespace {

[[noreturn]] void internal_error(const std::string& what) {
  throw Error("internal error: " + what, Error::Kind::failure);
}

std::unique_ptr<llvm::TargetMachine> machine_for(const Target& target) {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    // LLVM would end the process.
    llvm::install_fatal_error_handler(
        [](void*, const char* reason, bool) { internal_error(reason); });
  });
  const llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string problem;
  llvm::TargetOptions options;
  options.MCOptions.AsmVerbose = false;
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, problem)
          ->createTargetMachine(triple, target.name, fmt::format("+ptx{}", target.ptx_version),
                                options, std::nullopt, std::nullopt,
                                llvm::CodeGenOptLevel::Default));
}

/// What MLIR's LLVM dialect has no word for.
void annotate(llvm::Module& module) {
  for (llvm::Function& function : module) {
    for (llvm::Argument& argument : function.args())
      if (argument.hasByValAttr())
        argument.addAttr(llvm::Attribute::get(module.getContext(), "nvvm.grid_constant"));
    if (!function.isDeclaration()) function.setConvergent();
    for (llvm::Instruction& instruction : llvm::instructions(function)) {
      auto* call = dyn_cast<llvm::CallInst>(&instruction);
      if (!call || !call->isInlineAsm()) continue;
      call->setDoesNotThrow();
      if (cast<llvm::InlineAsm>(call->getCalledOperand())->hasSideEffects()) {
        call->setConvergent();
      } else {
        call->setDoesNotAccessMemory();
        call->removeFnAttr(llvm::Attribute::Convergent);
        call->addFnAttr(llvm::Attribute::WillReturn);
      }
    }
  }
}

void optimise(llvm::Module& module, llvm::TargetMachine& machine, bool has_library) {
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  // O3 would double the time, and make a matmul longer.
  const std::string list =
      std::string(has_library ? "nvvm-reflect,always-inline,globaldce," : "") +
      "function(nvvm-intr-range,sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
      "loop-mssa(licm),early-cse,adce)";
  llvm::ModulePassManager passes;
  if (llvm::Error error = builder.parsePassPipeline(passes, list))
    internal_error(llvm::toString(std::move(error)));
  passes.run(module, modules);
}

}  // namespace

std::string emit_ptx(ModuleOp module, const Target& target) {
  registerBuiltinDialectTranslation(*module.getContext());
  registerLLVMDialectTranslation(*module.getContext());
  module.getContext()->getOrLoadDialect("nvvm");  // It translates the launch bounds.
  std::string preamble = ".extern .shared .align 1024 .b8 shared_memory[];\n";
  module.walk([&](LLVM::LLVMFuncOp function) {
    if (auto notes = function->getAttrOfType<StringAttr>(notes_attribute)) preamble += notes.str();
  });
  if (auto foreign = module->getAttrOfType<StringAttr>(kiln::detail::foreign_ptx_attribute))
    preamble += foreign.str();

  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  const std::unique_ptr<llvm::Module> code = translateModuleToLLVMIR(module, context, "kiln", true);
  if (!code) internal_error("the kernel could not be translated to LLVM");
  const std::unique_ptr<llvm::TargetMachine> machine = machine_for(target);
  code->setTargetTriple(machine->getTargetTriple());
  code->setDataLayout(machine->createDataLayout());
  code->setModuleInlineAsm(preamble);
  annotate(*code);
  optimise(*code, *machine, link_libdevice(*code));
  shorten_live_ranges(*code);
  limit_time_on_long_code(*code);

  SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  llvm::legacy::PassManager passes;
  machine->addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::AssemblyFile, true);
  passes.run(*code);
  return text.str().str();
}

}  // namespace kiln::ir
