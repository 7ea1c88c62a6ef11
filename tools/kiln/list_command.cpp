#include <iostream>
#include <set>

#include "kiln/runtime/error.h"
#include "kiln/tools/kiln/commands.h"
#include "kiln/tools/kiln/environment.h"
#include "kiln/tools/kiln/inputs.h"

namespace kiln::cli {
namespace {

int list(const CommandLine& line) {
  if (!line.words().empty()) throw Error("list takes no arguments");
  std::set<std::string> seen;
  for (const Kernel& kernel : available_kernels(line))
    if (seen.insert(kernel.name()).second) std::cout << signature(kernel) << '\n';
  return 0;
}

}  // namespace

Command list_command() {
  return {"list", "", "List the kernels, with their inputs and parameters.",
          with_common_options({}), list};
}

}  // namespace kiln::cli
