#include <fmt/format.h>

#include <algorithm>
#include <iostream>

#include "runtime/error.h"
#include "runtime/tune.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/inputs.h"

namespace kiln::cli {
namespace {

using Outcome = Trial::Outcome;

std::string title_of(const Trial& trial) {
  return trial.configuration.empty() ? "(no tunables)" : describe(trial.configuration);
}

void show_progress(const Trial& trial, size_t done, size_t total) {
  const std::string verdict = trial.outcome == Outcome::skipped ? "skipped: " + trial.reason
                              : trial.outcome == Outcome::wrong ? "wrong: " + trial.reason
                              : trial.seconds ? fmt::format("{:.2f} us", *trial.seconds * 1e6)
                                              : "right";
  std::cerr << fmt::format("[{}/{}] {}: {}\n", done, total, title_of(trial), verdict);
}

int tune_kernel(const CommandLine& line) {
  if (line.words().empty()) throw Error("tune needs a kernel's name; `kiln list` shows them");
  const Catalog kernels(line);
  const Kernel& kernel = kernels.find(line.words()[0]);
  TuneOptions options{.progress = show_progress};
  options.seconds = line.real("--seconds", options.seconds, 0, 600);
  if (const auto name = line.value("--against")) options.reference = kernels.find(*name);
  std::vector<Input> inputs =
      parse_inputs(kernel, std::span(line.words()).subspan(1), chosen_dtype(line));
  const std::shared_ptr<Device> device = open_device(line);
  const std::vector<Array> arrays = upload_files(inputs, *device);

  const Tuning tuning = tune(kernel, *device, OwnedCall(inputs), options);
  const auto count = [&](Outcome outcome) {
    return std::ranges::count(tuning.trials, outcome, &Trial::outcome);
  };
  std::cout << fmt::format("{} right, {} skipped, {} wrong\n", count(Outcome::right),
                           count(Outcome::skipped), count(Outcome::wrong));
  if (tuning.winner) {
    const Trial &best = tuning.trials[*tuning.winner], &untuned = tuning.trials[0];
    std::cout << fmt::format("winner on {}: {}, {:.2f} us", device->name(), title_of(best),
                             *best.seconds * 1e6);
    if (untuned.seconds)
      std::cout << fmt::format(", {:.3f}x the untuned speed", *untuned.seconds / *best.seconds);
    std::cout << (tuning.file.empty() ? "" : "\nstored in " + tuning.file) << '\n';
  } else {
    std::cout << "no winner: the simulator checks configurations, but only a GPU can time them\n";
  }
  if (count(Outcome::wrong) > 0)
    throw Error(kernel.name() + " is wrong in some configurations", Error::Kind::failure);
  return 0;
}

}  // namespace

Command tune_command() {
  return {
      "tune", "KERNEL INPUT... [KEY=VALUE...]",
      "Find and store the fastest values of a kernel's tunables.\n"
      "An INPUT is a file or a description such as bf16[4096,4096], which is filled at random.\n"
      "Every configuration's result is checked; the simulator does only that.\n"
      "KILN_TUNING_FILE names the file of winners, which later calls and bundles use.\n"
      "  --against KERNEL  the reference; by default the untuned kernel\n"
      "  --seconds S       how long the fastest few race (0.5)\n"
      "  --load FILE       take kernels from a .cpp or a shared library",
      with_common_options({{"--against"}, {"--seconds"}}), tune_kernel};
}

}  // namespace kiln::cli
