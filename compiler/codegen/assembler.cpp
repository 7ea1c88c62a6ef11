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
      Resources& entry = variant.resources.back();
      entry.spilled_bytes = number_after(line, "stack frame,");
      if (entry.spilled_bytes > 0)
        variant.warnings.push_back(
            fmt::format("{} spills {} bytes a thread; use smaller tiles or more warps", entry.entry,
                        entry.spilled_bytes));
    } else if (line.contains(" registers")) {
      variant.resources.back().registers = number_after(line, "Used");
    }
  }
}

/// Asks for fewer blocks on an SM for each entry that spills. Returns whether there was any.
bool lower_occupancy(Variant& variant) {
  const std::string directive = ".minnctapersm ";
  bool lowered = false;
  for (const Resources& used : variant.resources) {
    const size_t entry = variant.ptx.find(".entry " + used.entry + "(");
    const size_t body = variant.ptx.find('{', entry), place = variant.ptx.find(directive, entry);
    if (used.spilled_bytes == 0 || body == std::string::npos ||
        variant.ptx.find(".maxnreg", entry) < body)
      continue;
    if (place > body) {
      // Left to itself, the assembler spills a little to fit one more block.
      variant.ptx.insert(body, directive + "1\n");
      lowered = true;
    } else if (const int blocks = number_after(StringRef(variant.ptx).substr(place), directive);
               blocks > 1) {
      variant.ptx.replace(place + directive.size(), std::to_string(blocks).size(),
                          std::to_string(blocks - std::max(1, blocks / 6)));
      lowered = true;
    }
  }
  return lowered;
}

void assemble_once(Variant& variant) {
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

  const std::string target = "--gpu-name=" + variant.target;
  const std::array options{target.c_str(), "--verbose", "--generate-line-info"};
  if (nvPTXCompilerCompile(handle, options.size(), options.data()) != NVPTXCOMPILE_SUCCESS) {
    const std::string errors = text(nvPTXCompilerGetErrorLogSize, nvPTXCompilerGetErrorLog);
    if (!raise_version(variant, errors)) report_failure(variant, errors);
    return assemble_once(variant);
  }
  size_t size = 0;
  nvPTXCompilerGetCompiledProgramSize(handle, &size);
  variant.cubin.resize(size);
  nvPTXCompilerGetCompiledProgram(handle, variant.cubin.data());
  // Lost speed is reported as mere information.
  read_report(variant, text(nvPTXCompilerGetInfoLogSize, nvPTXCompilerGetInfoLog));
}

}  // namespace

void assemble(Variant& variant) {
  const std::vector<std::string> warnings = variant.warnings;
  assemble_once(variant);
  while (lower_occupancy(variant)) {
    variant.resources.clear();
    variant.warnings = warnings;
    assemble_once(variant);
  }
}

std::string assembler_version() {
  unsigned major = 0, minor = 0;
  nvPTXCompilerGetVersion(&major, &minor);
  return fmt::format("{}.{}", major, minor);
}

}  // namespace kiln::detail
