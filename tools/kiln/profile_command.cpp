#include <iostream>

#include "runtime/error.h"
#include "runtime/profile.h"
#include "runtime/timeline.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/files.h"
#include "tools/kiln/inputs.h"

namespace kiln::cli {
namespace {

int profile_kernel(const CommandLine& line) {
  if (line.words().empty()) throw Error("profile needs a kernel's name; `kiln list` shows them");
  const Kernel kernel = configured(Catalog(line).find(line.words()[0]), line);
  const double seconds = line.real("--seconds", 0.25, 0, 600);
  std::vector<Input> inputs =
      parse_inputs(kernel, std::span(line.words()).subspan(1), chosen_dtype(line));
  std::string counts;
  const auto count = [&](std::string_view entry, std::span<const LineTraffic> lines) {
    counts += "\n" + std::string(entry) + "\n" + to_string(lines);
  };
  const std::shared_ptr<Device> device = open_device(line, {.checks = false, .count = count});
  const std::vector<Array> arrays = upload_files(inputs, *device);
  const OwnedCall call(inputs);
  std::string report = describe(profile(kernel, *device, call, seconds));
  report += counts;
  if (line.has("--trace") || line.has("--svg")) {
    const Timeline waits = timeline(kernel, *device, call);
    std::vector<FileContents> files;
    if (const auto path = line.value("--trace")) files.push_back({*path, to_perfetto(waits)});
    if (const auto path = line.value("--svg")) files.push_back({*path, to_svg(waits)});
    write_files(files);
    report += describe(waits);
  }
  std::cout << report;
  return 0;
}

}  // namespace

Command profile_command() {
  return {
      "profile", "KERNEL INPUT... [KEY=VALUE...]",
      "Show a kernel's time, its place on the roofline, and what limits its occupancy.\n"
      "An INPUT is a file or a description such as bf16[4096,4096], which is filled at random.\n"
      "The simulator gives no time, but each source line's bytes, sectors and bank conflicts.\n"
      "  --trace FILE.json    write when each role works and waits, for Perfetto\n"
      "  --svg FILE.svg       draw that\n"
      "  --config NAME=N,...  fix the kernel's tunables\n"
      "  --seconds S          how long to measure (0.25)\n"
      "  --load FILE          take kernels from a .cpp, a shared library or a bundle",
      with_common_options({{"--config"}, {"--seconds"}, {"--svg"}, {"--trace"}}), profile_kernel};
}

}  // namespace kiln::cli
