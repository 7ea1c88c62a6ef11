#include <iostream>

#include "runtime/error.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/inputs.h"

namespace kiln::cli {
namespace {

int list(const CommandLine& line) {
  if (!line.words().empty()) throw Error("list takes no arguments");
  const Catalog catalog(line);
  for (const Kernel& kernel : catalog.kernels()) std::cout << signature(kernel) << '\n';
  return 0;
}

}  // namespace

Command list_command() {
  return {"list", "", "List the kernels, with their inputs and parameters.",
          with_common_options({}), list};
}

}  // namespace kiln::cli
