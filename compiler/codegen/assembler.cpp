#include "compiler/codegen/assembler.h"

#include <fmt/format.h>
#include <nvPTXCompiler.h>

#include <memory>

#include "compiler/inspect.h"
#include "compiler/targets/target.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringRef.h"
#include "runtime/cuda/ptx_version.h"
#include "runtime/error.h"
#include "runtime/internal/parallel.h"

namespace kiln::detail {

namespace {

using llvm::StringRef;

int number_after(StringRef text, StringRef word) {
  int number = 0;
  text.split(word).second.ltrim().consumeInteger(10, number);
  return number;
}

/// The author's "file:line" for a line of the PTX, by its `.loc` and `.file` directives.
std::string source_of(StringRef ptx, int ptx_line) {
  llvm::SmallVector<StringRef, 0> lines;
  ptx.split(lines, '\n');
  for (int i = std::min<int>(ptx_line, static_cast<int>(lines.size())) - 1; i >= 0; --i) {
    StringRef directive = lines[i].ltrim();
    int file = 0, line = 0;
    if (!directive.consume_front(".loc\t") || directive.consumeInteger(10, file) ||
        directive.ltrim().consumeInteger(10, line) || line == 0)
      continue;
    const StringRef path = ptx.split(fmt::format(".file\t{} \"", file)).second.split('"').first;
    return fmt::format("{}:{}", path.str(), line);
  }
  return "kernel";
}

std::string first_call(StringRef ptx) {
  return source_of(ptx, ptx.take_front(ptx.find("\tcall")).count('\n'));
}

[[noreturn]] void report_failure(const Variant& variant, StringRef log) {
  const StringRef first = log.split('\n').first;
  const StringRef reason = first.rsplit(" : ").second.trim();
  throw Error(fmt::format("{}: the assembler refused {} for {}: {}",
                          source_of(variant.ptx, number_after(first, ", line")),
                          first.contains(", line") ? "an instruction" : "the kernel",
                          variant.target, (reason.empty() ? first : reason).str()));
}

std::pair<int, int> version_in(StringRef text) {
  return {number_after(text, ".version "), number_after(text.split(".version ").second, ".")};
}

StringRef version_line(StringRef ptx) {
  return ptx.substr(ptx.find(".version ")).split('\n').first;
}

void set_version(std::string& ptx, StringRef line) {
  ptx.replace(ptx.find(".version "), version_line(ptx).size(), line);
}

/// Raises the PTX's version to the latest that the assembler's errors ask for, and notes the cause
/// for an older driver's refusal. Returns whether they ask for any.
bool raise_version(Variant& variant, StringRef log) {
  std::pair<int, int> latest = version_in(variant.ptx);
  std::string cause;
  for (StringRef line : llvm::split(log, '\n')) {
    const auto [feature, need] = line.split(" requires PTX ISA");
    if (version_in(need) <= latest) continue;
    latest = version_in(need);
    cause = fmt::format("{}: {}", source_of(variant.ptx, number_after(line, ", line")),
                        feature.rsplit(" : ").second.trim().str());
  }
  if (cause.empty()) return false;
  set_version(variant.ptx, fmt::format(".version {}.{} {}{}", latest.first, latest.second,
                                       cuda::ptx_version_note, cause));
  return true;
}

void read_report(Variant& variant, StringRef log) {
  for (StringRef line : llvm::split(log, '\n')) {
    if (line.contains("Compiling entry function")) {
      variant.resources.push_back({line.split('\'').second.split('\'').first.str()});
    } else if (line.contains("Potential Performance Loss")) {
      const StringRef cause = line.split("Loss: ").second;
      variant.warnings.push_back(
          line.contains("setmaxnreg") ? "the roles' register budgets are ignored: " + cause.str()
          : line.contains("C7510")
              ? first_call(variant.ptx) +
                    ": print or check makes each mma_async finish before the next starts"
              : "products do not overlap: " + cause.str());
    } else if (variant.resources.empty()) {
      continue;
    } else if (line.contains("spill stores")) {
      variant.resources.back().spilled_bytes = number_after(line, "stack frame,");
    } else if (line.contains(" registers")) {
      variant.resources.back().registers = number_after(line, "Used");
    }
  }
}

/// If `thrifty`, the assembler leaves out the optimisations that cost the most registers.
void assemble(Variant& variant, bool thrifty) {
  nvPTXCompilerHandle handle = nullptr;
  if (nvPTXCompilerCreate(&handle, variant.ptx.size(), variant.ptx.c_str()) != NVPTXCOMPILE_SUCCESS)
    throw Error("the assembler could not start", Error::Kind::failure);
  const std::unique_ptr<nvPTXCompilerHandle, decltype(&nvPTXCompilerDestroy)> owner(
      &handle, nvPTXCompilerDestroy);
  auto text = [&](auto get_size, auto get) {
    size_t size = 0;
    get_size(handle, &size);
    std::string log(size + 1, '\0');
    get(handle, log.data());
    log.resize(log.find('\0'));
    return log;
  };

  // With --split-compile, its threads would print what it reports, and leave that out of the log.
  const std::string target = "--gpu-name=" + variant.target;
  std::vector options{target.c_str(), "--verbose", "--generate-line-info"};
  if (thrifty) options.push_back("--register-usage-level=2");
  if (nvPTXCompilerCompile(handle, static_cast<int>(options.size()), options.data()) !=
      NVPTXCOMPILE_SUCCESS) {
    const std::string errors = text(nvPTXCompilerGetErrorLogSize, nvPTXCompilerGetErrorLog);
    if (!raise_version(variant, errors)) report_failure(variant, errors);
    return assemble(variant, thrifty);
  }
  size_t size = 0;
  nvPTXCompilerGetCompiledProgramSize(handle, &size);
  nvPTXCompilerGetCompiledProgram(handle, variant.cubins.emplace_back(size, '\0').data());
  // Lost speed is reported as mere information.
  read_report(variant, text(nvPTXCompilerGetInfoLogSize, nvPTXCompilerGetInfoLog));
}

int most_spilled(const Variant& variant) {
  return std::ranges::max(variant.resources, {}, &Resources::spilled_bytes).spilled_bytes;
}

/// Where threads load their own operands, the assembler does so as early as registers allow, and
/// can overshoot by a few. A thrifty try often fits then, if the entry has all the registers that
/// it can get.
Variant assembled(const std::string& target, const std::string& ptx) {
  Variant first{.target = target, .ptx = ptx}, second = first;
  assemble(first, false);
  const int spilled = most_spilled(first);
  if (target_named(target).register_budgets || spilled == 0 || spilled > 64 ||
      !(StringRef(ptx).contains(".minnctapersm 1\n") || StringRef(ptx).contains(".maxnreg")))
    return first;
  assemble(second, true);
  return most_spilled(second) == 0 ? second : first;
}

/// The PTX without the other entries.
std::string only(StringRef ptx, const std::string& entry) {
  constexpr StringRef start = "\n.visible .entry ";
  const size_t own = ptx.find((start + entry + "(").str()), tail = ptx.rfind("\n}\n") + 2;
  return (ptx.take_front(ptx.find(start)) +
          ptx.slice(own, std::min(ptx.find(start, own + 1), tail)) + ptx.drop_front(tail))
      .str();
}

}  // namespace

void Assembler::fill_in(Variant& variant) {
  std::vector<std::string> texts;
  if (apart_)
    for (const Launch& launch : variant.plan.launches)
      texts.push_back(only(variant.ptx, launch.entry));
  else
    texts.push_back(variant.ptx);
  std::vector<Variant> parts(texts.size());
  in_parallel(parts.size(), [&](size_t i) {
    const auto known = known_.find(texts[i]);
    parts[i] = known != known_.end() ? known->second : assembled(variant.target, texts[i]);
  });

  variant.cubins.clear(), variant.resources.clear(), variant.warnings.clear();
  for (auto [text, part] : llvm::zip(texts, parts)) {
    llvm::append_range(variant.cubins, part.cubins);
    llvm::append_range(variant.resources, part.resources);
    llvm::append_range(variant.warnings, part.warnings);
    if (version_in(part.ptx) > version_in(variant.ptx))
      set_version(variant.ptx, version_line(part.ptx));
    known_.try_emplace(std::move(text), std::move(part));
  }
}

std::string assemble_together(const Variant& variant) {
  return assembled(variant.target, variant.ptx).cubins.front();
}

}  // namespace kiln::detail
