#include "compiler/compile.h"

#include <chrono>
#include <filesystem>
#include <fstream>

#include "compiler/codegen/assembler.h"
#include "compiler/codegen/foreign_ptx.h"
#include "compiler/codegen/plan.h"
#include "compiler/codegen/ptx.h"
#include "compiler/inspect.h"
#include "compiler/ir/facts.h"
#include "compiler/ir/math.h"
#include "compiler/lowering/emitter.h"
#include "compiler/passes/passes.h"
#include "compiler/targets/budget.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "runtime/error.h"

namespace kiln::ir {

namespace {

/// Gathers MLIR's errors, and the passes' explanations.
class Diagnostics : ScopedDiagnosticHandler {
 public:
  explicit Diagnostics(MLIRContext* context) : ScopedDiagnosticHandler(context) {
    setHandler([this](Diagnostic& diagnostic) {
      const std::string line = describe(diagnostic.getLocation()) + ": " + diagnostic.str();
      if (diagnostic.getSeverity() == DiagnosticSeverity::Remark) decisions.push_back(line);
      if (diagnostic.getSeverity() == DiagnosticSeverity::Error && error.empty()) error = line;
    });
  }

  void verify(ModuleOp module, StringRef after) const {
    if (failed(mlir::verify(module)))
      throw Error(fmt::format("{}\n  internal error after {}", error, after.str()),
                  Error::Kind::failure);
  }

  std::string error;
  std::vector<std::string> decisions;
};

/// With KILN_DUMP set, writes each stage's result, and their times, into a new folder there.
class Dump {
 public:
  explicit Dump(StringRef kernel) {
    const char* root = std::getenv("KILN_DUMP");
    if (!root || !*root) return;
    std::string name = kernel.take_front(100).str();
    std::replace_if(name.begin(), name.end(), [](char c) { return !llvm::isAlnum(c); }, '_');
    std::error_code problem;
    std::filesystem::create_directories(root, problem);
    for (int number = 0; !problem; ++number) {
      folder_ = std::filesystem::path(root) / fmt::format("{}.{}", name, number);
      if (std::filesystem::create_directory(folder_, problem)) return;
    }
    throw Error(fmt::format("KILN_DUMP: cannot write to {}: {}", root, problem.message()));
  }

  void stage(StringRef name, StringRef extension, function_ref<std::string()> content) {
    if (folder_.empty()) return;
    const std::chrono::duration<double, std::milli> time = Clock::now() - start_;
    std::ofstream(folder_ / "times.txt", std::ios::app)
        << fmt::format("{:8.2f} ms  {}\n", time.count(), name.str());
    std::ofstream(folder_ / fmt::format("{:02}-{}.{}", count_++, name.str(), extension.str()),
                  std::ios::binary)
        << content();
    start_ = Clock::now();
  }
  void stage(StringRef name, ModuleOp module) {
    stage(name, "mlir", [&] { return to_text(module); });
  }

 private:
  using Clock = std::chrono::steady_clock;
  std::filesystem::path folder_;
  Clock::time_point start_ = Clock::now();
  int count_ = 0;
};

void run(const NamedPass& pass, ModuleOp module) {
  for (LaunchOp launch : collect<LaunchOp>(module)) pass.run(launch);
}

/// Each try assembles the module again, so this passes over counts that would still spill: one more
/// register saves at most about 20 bytes of stores. With no count asked for, the assembler spills a
/// little to fit one more block, and 1 stops that.
int next_occupancy(Operation* entry, int blocks, const kiln::detail::Resources& used) {
  const int warps = entry->getAttrOfType<DenseI32ArrayAttr>("nvvm.reqntid")[0] / 32;
  const int needed = used.registers + used.spilled_bytes / 20;
  do {
    blocks = std::max(1, blocks - std::max(1, blocks / 6));
  } while (blocks > 1 && registers_at_start(warps, blocks) < std::min(needed, 248));
  return blocks;
}

/// Asks for fewer blocks on an SM for each entry that spills, or else warns of the spill. Says
/// whether it asked.
bool lower_occupancy(ModuleOp module, kiln::detail::Variant& variant) {
  bool lowered = false;
  for (const kiln::detail::Resources& used : variant.resources) {
    Operation* entry = module.lookupSymbol(used.entry);
    const auto asked = entry ? entry->getAttrOfType<IntegerAttr>(occupancy_attribute) : nullptr;
    const int blocks = asked ? static_cast<int>(asked.getInt()) : 0;
    // One spilled register costs less than one block of a few.
    if (used.spilled_bytes <= (blocks >= 2 && blocks <= 4 ? 4 : 0)) continue;
    if (!entry || entry->hasAttr(registers_attribute) || blocks == 1) {
      variant.warnings.push_back(
          fmt::format("{} spills {} bytes a thread; use smaller tiles or more warps", used.entry,
                      used.spilled_bytes));
      continue;
    }
    const int fewer = next_occupancy(entry, blocks, used);
    entry->setAttr(occupancy_attribute, Builder(entry).getI32IntegerAttr(fewer));
    // Nothing else in the PTX follows from it, so LLVM need not run again.
    std::string& ptx = variant.ptx;
    const size_t start = ptx.find(".entry " + used.entry + "(");
    const size_t place = ptx.find(blocks > 0 ? ".minnctapersm" : ".reqntid", start);
    ptx.replace(place, blocks > 0 ? ptx.find('\n', place) + 1 - place : 0,
                fmt::format(".minnctapersm {}\n", fewer));
    lowered = true;
  }
  return lowered;
}

OwningOpRef<ModuleOp> parse(const std::string& text, const std::string& name, MLIRContext& context,
                            const Diagnostics& diagnostics) {
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(text, &context, name);
  if (!module) throw Error(diagnostics.error);
  return module;
}

std::string print(ModuleOp module, bool locations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  module.print(stream, OpPrintingFlags().enableDebugInfo(locations).assumeVerified());
  return text + "\n";
}

}  // namespace

std::unique_ptr<MLIRContext> make_context() {
  auto context = std::make_unique<MLIRContext>(MLIRContext::Threading::DISABLED);
  context->loadDialect<KilnDialect, math::MathDialect, LLVM::LLVMDialect>();
  register_nvvm(*context);
  context->printOpOnDiagnostic(false);
  return context;
}

std::string to_text(ModuleOp module) { return print(module, true); }

kiln::detail::Variant compile(ModuleOp module, bool checked) {
  ProgramOp program = *module.getOps<ProgramOp>().begin();
  kiln::detail::Variant variant{.target = program.getTarget().str()};
  Diagnostics diagnostics(module.getContext());
  Dump dump(program.getName());
  dump.stage("traced", module);
  diagnostics.verify(module, "tracing");
  for (const NamedPass& pass : all_passes()) {
    run(pass, module);
    dump.stage(pass.name, module);
    if (checked) diagnostics.verify(module, pass.name);
  }
  build_plan(program, variant.plan);
  program.erase();
  if (variant.plan.launches.empty()) return variant;

  convert_to_llvm(module);
  dump.stage("llvm", module);
  // Foreign code may have variables, which all entries must share.
  kiln::detail::Assembler assembler(!module->hasAttr(kiln::detail::foreign_ptx_attribute));
  variant.ptx = emit_ptx(module, target_named(variant.target));
  do {
    dump.stage("kernel", "ptx", [&] { return variant.ptx; });
    assembler.fill_in(variant);
  } while (lower_occupancy(module, variant));
  for (const std::string& cubin : variant.cubins)
    dump.stage("kernel", "cubin", [&] { return cubin; });
  return variant;
}

}  // namespace kiln::ir

namespace kiln::detail {

std::vector<std::string> pass_names() {
  std::vector<std::string> names;
  for (const ir::NamedPass& pass : ir::all_passes()) names.push_back(pass.name.str());
  return names;
}

std::string run_passes(const std::string& text, const std::string& name,
                       std::span<const std::string> passes, bool locations) {
  const auto context = ir::make_context();
  ir::Diagnostics diagnostics(context.get());
  const auto module = ir::parse(text, name, *context, diagnostics);
  for (const std::string& wanted : passes) {
    const auto* pass = llvm::find_if(ir::all_passes(), [&](auto& p) { return p.name == wanted; });
    if (pass == ir::all_passes().end()) throw Error("unknown pass '" + wanted + "'");
    ir::run(*pass, *module);
    diagnostics.verify(*module, wanted);
  }
  return ir::print(*module, locations);
}

std::vector<std::string> explain_decisions(const std::string& text) {
  const auto context = ir::make_context();
  ir::Diagnostics diagnostics(context.get());
  const auto module = ir::parse(text, "ir", *context, diagnostics);
  for (const ir::NamedPass& pass : ir::all_passes()) ir::run(pass, *module);
  return diagnostics.decisions;
}

}  // namespace kiln::detail
