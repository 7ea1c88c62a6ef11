#include <iostream>

#include "kiln/runtime/error.h"
#include "kiln/runtime/profile.h"
#include "kiln/tools/kiln/commands.h"
#include "kiln/tools/kiln/environment.h"
#include "kiln/tools/kiln/inputs.h"

namespace kiln::cli {
namespace {

int profile_kernel(const CommandLine& line) {
  if (line.words().empty()) throw Error("profile needs a kernel's name; `kiln list` shows them");
  const Kernel kernel = configured(find_kernel(available_kernels(line), line.words()[0]), line);
  const double seconds = line.real("--seconds", 0.25, 0, 600);
  std::vector<Input> inputs =
      parse_inputs(kernel, std::span(line.words()).subspan(1), chosen_dtype(line));
  const std::shared_ptr<Device> device = open_device(line);
  const std::vector<Array> arrays = upload_files(inputs, *device);
  std::cout << describe(profile(kernel, *device, OwnedCall(inputs), seconds));
  return 0;
}

}  // namespace

Command profile_command() {
  return {
      "profile", "KERNEL INPUT... [KEY=VALUE...]",
      "Show a kernel's time, its place on the roofline, and what limits its occupancy.\n"
      "An INPUT is a file or a description such as bf16[4096,4096], which is filled at random.\n"
      "  --config NAME=N,...  fix the kernel's tunables\n"
      "  --seconds S          how long to measure (0.25)\n"
      "  --load FILE          take kernels from a .cpp, a shared library or a bundle",
      with_common_options({{"--config"}, {"--seconds"}}), profile_kernel};
}

}  // namespace kiln::cli
