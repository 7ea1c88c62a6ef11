#include <iostream>

#include "kiln/runtime/error.h"
#include "kiln/runtime/plan.h"
#include "kiln/tools/kiln/commands.h"
#include "kiln/tools/kiln/environment.h"
#include "kiln/tools/kiln/files.h"
#include "kiln/tools/kiln/inputs.h"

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

int compile(const CommandLine& line) {
  if (line.words().empty()) throw Error("compile needs a kernel's name; `kiln list` shows them");
  const std::string form = line.value("--emit").value_or("ptx");
  if (form != "ir" && form != "ptx" && form != "cubin")
    throw Error("--emit takes ir, ptx or cubin, not '" + form + "'");
  if (form != "ir" && form != "ptx" && !line.has("-o")) throw Error("--emit " + form + " needs -o");
  const std::vector<Kernel> kernels = available_kernels(line);
  const Kernel& kernel = find_kernel(kernels, line.words()[0]);
  const OwnedCall call(
      parse_inputs(kernel, std::span(line.words()).subspan(1), chosen_dtype(line)));
  const std::string target = chosen_target(line);

  FileContents file{.path = line.value("-o").value_or("-")};
  if (form == "ir") {
    file.bytes = kernel.ir(target, call);
  } else {
    kernel.outputs(target, call);  // Holds the inputs to the kernel's requirements.
    const auto variant = kernel.variant(target, call);
    report(*variant, line.has("--resources"));
    file.bytes =
        form == "ptx" ? variant->ptx : std::string(variant->cubin.begin(), variant->cubin.end());
  }
  write_files({file});
  return 0;
}

}  // namespace

Command compile_command() {
  return {"compile", "KERNEL INPUT... [KEY=VALUE...] [--emit ir|ptx|cubin] [-o FILE]",
          "Compile a kernel, with no need of a GPU.\n"
          "An INPUT is a .npy file or a description such as bf16[4096,4096]; a T after it swaps\n"
          "the last two axes in memory. By default PTX goes to standard output.\n"
          "  --target sm_90a  by default the GPU's, or else sm_90a\n"
          "  --dtype bf16     convert floating inputs\n"
          "  --resources      print each entry's registers, spills, threads and shared memory",
          with_common_options({{"--emit"}, {"-o"}, {"--resources", Option::Takes::nothing}}),
          compile};
}

}  // namespace kiln::cli
