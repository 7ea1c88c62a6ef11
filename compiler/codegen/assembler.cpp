#include "compiler/codegen/assembler.h"

#include <fmt/format.h>
#include <nvPTXCompiler.h>

#include <memory>

#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringRef.h"
#include "runtime/cuda/ptx_version.h"
#include "runtime/error.h"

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

/// Raises the PTX's version to the latest that the assembler's errors ask for, and notes the cause
/// for an older driver's refusal. Returns whether they ask for any.
bool raise_version(Variant& variant, StringRef log) {
  const size_t start = variant.ptx.find(".version "),
               length = variant.ptx.find('\n', start) - start;
  const auto version_in = [](StringRef text) {
    const StringRef number = text.split(".version ").second;
    return std::pair(number_after(text, ".version "), number_after(number, "."));
  };
  std::pair<int, int> latest = version_in(StringRef(variant.ptx).substr(start, length));
  std::string cause;
  for (StringRef line : llvm::split(log, '\n')) {
    const auto [feature, need] = line.split(" requires PTX ISA");
    if (version_in(need) <= latest) continue;
    latest = version_in(need);
    cause = fmt::format("{}: {}", source_of(variant.ptx, number_after(line, ", line")),
                        feature.rsplit(" : ").second.trim().str());
  }
  if (cause.empty()) return false;
  variant.ptx.replace(start, length,
                      fmt::format(".version {}.{} {}{}", latest.first, latest.second,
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

}  // namespace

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
  variant.cubin.resize(size);
  nvPTXCompilerGetCompiledProgram(handle, variant.cubin.data());
  // Lost speed is reported as mere information.
  read_report(variant, text(nvPTXCompilerGetInfoLogSize, nvPTXCompilerGetInfoLog));
}

}  // namespace kiln::detail
