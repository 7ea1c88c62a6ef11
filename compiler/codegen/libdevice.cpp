#include "compiler/codegen/ptx.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/Module.h"
#include "llvm/Linker/Linker.h"
#include "runtime/error.h"

// Embedded, so that the library needs no CUDA toolkit where it runs.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    "kiln_libdevice_begin: .incbin \"" KILN_LIBDEVICE
    "\"\n"
    "kiln_libdevice_end:\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char kiln_libdevice_begin[],
    kiln_libdevice_end[];

namespace kiln::ir {

bool link_libdevice(llvm::Module& module) {
  auto is_math = [](const llvm::Function& function) {
    return function.getName().starts_with("__nv_");
  };
  if (llvm::none_of(module, is_math)) return false;
  const StringRef bytes(kiln_libdevice_begin, kiln_libdevice_end - kiln_libdevice_begin);
  auto library =
      llvm::cantFail(llvm::getLazyBitcodeModule({bytes, "libdevice"}, module.getContext()));
  library->setTargetTriple(module.getTargetTriple());
  library->setDataLayout(module.getDataLayout());
  if (llvm::Linker::linkModules(module, std::move(library), llvm::Linker::LinkOnlyNeeded))
    throw Error("internal error: libdevice could not be linked", Error::Kind::failure);
  for (llvm::Function& function : module) {
    if (function.getCallingConv() == llvm::CallingConv::PTX_Kernel) continue;
    if (function.isDeclaration()) {
      if (is_math(function)) throw Error("libdevice has no " + function.getName().str());
      continue;
    }
    // A real call would make ptxas serialise wgmma.
    function.setLinkage(llvm::GlobalValue::InternalLinkage);
    function.removeFnAttr(llvm::Attribute::NoInline);
    function.addFnAttr(llvm::Attribute::AlwaysInline);
  }
  return true;
}

}  // namespace kiln::ir
