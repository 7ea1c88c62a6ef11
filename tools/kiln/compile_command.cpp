#include <algorithm>
#include <iostream>

#include "runtime/bundle.h"
#include "runtime/error.h"
#include "runtime/plan.h"
#include "tools/kiln/backward.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/description.h"
#include "tools/kiln/embedding.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/files.h"
#include "tools/kiln/inputs.h"

#ifdef KILN_HAS_LIBRARY
#include "compiler/inspect.h"
#endif

namespace kiln::cli {
namespace {

void report(const detail::Variant& variant, bool with_resources) {
  for (const std::string& warning : variant.warnings) std::cerr << "warning: " << warning << '\n';
  if (!with_resources) return;
  for (const detail::Resources& used : variant.resources) {
    std::cerr << used.entry << ": " << used.registers << " registers, " << used.spilled_bytes
              << " bytes spilled";
    for (const detail::Launch& launch : variant.plan.launches) {
      if (launch.entry != used.entry) continue;
      std::cerr << ", " << launch.threads << " threads, " << launch.shared_bytes
                << " bytes of shared memory";
      break;
    }
    std::cerr << '\n';
  }
}

std::string one_cubin(const detail::Variant& variant) {
  if (variant.cubins.size() <= 1) return std::string(variant.cubin_of(0));
#ifdef KILN_HAS_LIBRARY
  return detail::assemble_together(variant);
#else
  throw Error("each launch has a cubin of its own, and this build has no compiler to join them");
#endif
}

void explain([[maybe_unused]] const std::string& ir) {
#ifdef KILN_HAS_LIBRARY  // Without it, no kernel has IR.
  // Passes make several operations of one line, and decide alike for each.
  std::vector<std::string> decisions = detail::explain_decisions(ir);
  decisions.erase(std::unique(decisions.begin(), decisions.end()), decisions.end());
  for (const std::string& decision : decisions) std::cout << decision << '\n';
#endif
}

/// Each example is KERNEL INPUT... [KEY=VALUE...], and a `+` parts them.
int export_bundle(const CommandLine& line) {
  const Catalog kernels(line);
  BundleWriter writer;
  using enum BundleWriter::Branches;
  const auto branches = line.has("--only-examples") ? taken : line.has("--aligned") ? aligned : all;
  const std::vector<std::string>& words = line.words();
  for (auto first = words.begin();;) {
    const auto end = std::find(first, words.end(), "+");
    if (first == end) throw Error("a + must stand between two examples");
    const Kernel kernel = configured(kernels.find(*first), line);
    std::vector<SizeRange> ranges;
    const std::vector<Input> inputs =
        parse_inputs(kernel, {first + 1, end}, chosen_dtype(line), &ranges);
    if (!ranges.empty() && line.has("--backward"))
      throw Error("--backward takes no range of sizes; give the backward kernel its own example");
    const OwnedCall call(inputs);
    for (const std::string& target : chosen_targets(line)) {
      if (ranges.empty())
        writer.add(kernel, target, call, branches);
      else
        writer.add(kernel, target, call, ranges);
      if (!line.has("--backward")) continue;
      const Kernel& backward = backward_of(kernels, *first);
      const std::vector<TensorView> outputs = kernel.outputs(target, call);
      const std::vector<Named> named =
          backward_arguments(kernel, backward, inputs, outputs, outputs);
      writer.add(backward, target, {.named = named}, branches);
    }
    if (end == words.end()) break;
    first = end + 1;
  }

  std::vector<FileContents> files = {{*line.value("-o"), writer.bytes()}};
  const Module module = parse_bundle(files[0].bytes);
  for (const Kernel& kernel : module.kernels())
    for (const auto& variant : kernel.known_variants()) report(*variant, line.has("--resources"));
  if (const std::optional<std::string> stem = line.value("--embed")) {
    const Embedding code = embed(files[0].bytes, stem->substr(stem->rfind('/') + 1));
    files.insert(files.end(), {{*stem + ".h", code.header}, {*stem + ".cpp", code.source}});
  }
  write_files(files);
  return 0;
}

int compile(const CommandLine& line) {
  if (line.words().empty()) throw Error("compile needs a kernel's name; `kiln list` shows them");
  const std::string form = line.value("--emit").value_or("ptx");
  if (form != "ir" && form != "ptx" && form != "cubin" && form != "bundle")
    throw Error("--emit takes ir, ptx, cubin or bundle, not '" + form + "'");
  if (form != "ir" && form != "ptx" && !line.has("-o")) throw Error("--emit " + form + " needs -o");
  for (const std::string option : {"--embed", "--only-examples", "--aligned", "--backward"})
    if (line.has(option) && form != "bundle") throw Error(option + " needs --emit bundle");
  if (line.has("--description") && form != "ptx" && form != "cubin")
    throw Error("--description needs --emit cubin or ptx");
  if (line.has("--explain") && form == "bundle")
    throw Error("--explain takes one variant, not a bundle");
  if (form == "bundle") return export_bundle(line);
  if (chosen_targets(line).size() > 1) throw Error("only a bundle can have several targets");
  const Catalog kernels(line);
  const Kernel kernel = configured(kernels.find(line.words()[0]), line);
  const OwnedCall call(
      parse_inputs(kernel, std::span(line.words()).subspan(1), chosen_dtype(line)));
  const std::string target = chosen_target(line);

  if (line.has("--explain")) {
    explain(kernel.ir(target, call));
    if (!line.has("-o")) return 0;
  }
  FileContents file{.path = line.value("-o").value_or("-")};
  std::vector<FileContents> files;
  if (form == "ir") {
    file.bytes = kernel.ir(target, call);
  } else {
    kernel.outputs(target, call);  // Holds the inputs to the kernel's requirements.
    const auto variant = kernel.variant(target, call);
    report(*variant, line.has("--resources"));
    file.bytes = form == "ptx" ? variant->ptx : one_cubin(*variant);
    if (const auto path = line.value("--description"))
      files.push_back({*path, describe_launches(kernel, *variant)});
  }
  files.push_back(file);
  write_files(files);
  return 0;
}

}  // namespace

Command compile_command() {
  return {
      "compile", "KERNEL INPUT... [KEY=VALUE...] [--emit ir|ptx|cubin|bundle] [-o FILE]",
      "Compile a kernel, with no need of a GPU.\n"
      "An INPUT is a .npy file or a description such as bf16[4096,4096]; a T after it swaps\n"
      "the last two axes in memory. By default PTX goes to standard output.\n"
      "  --target sm_90a  by default the GPU's, or else sm_90a\n"
      "  --dtype bf16     convert floating inputs\n"
      "  --load FILE      take kernels from a .cpp, a shared library or a bundle\n"
      "  --config NAME=N  fix a tunable of the kernel\n"
      "  --explain        print what the compiler decided at which line, in place of the PTX\n"
      "  --resources      print each entry's registers, spills, threads and shared memory\n"
      "  --description F  write JSON that says how to launch the cubin or PTX\n"
      "A bundle takes several examples, parted by +, and a list such as --target sm_80,sm_90a.\n"
      "An example such as bf16[1..8192,4096] gets only the variants for that range of sizes.\n"
      "  --only-examples  compile the variant that each example takes, not those of all sizes\n"
      "  --aligned        leave out the variants for rows that are less aligned than the "
      "example's\n"
      "  --backward       add each example's backward kernel\n"
      "  --embed PATH     also write PATH.h, with typed functions, and PATH.cpp, with the bundle",
      with_common_options({{"--emit"},
                           {"--config"},
                           {"-o"},
                           {"--description"},
                           {"--embed"},
                           {"--aligned", Option::Takes::nothing},
                           {"--only-examples", Option::Takes::nothing},
                           {"--backward", Option::Takes::nothing},
                           {"--explain", Option::Takes::nothing},
                           {"--resources", Option::Takes::nothing}}),
      compile};
}

}  // namespace kiln::cli
