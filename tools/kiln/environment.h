#pragma once

#include <memory>

#include "runtime/kernel.h"
#include "runtime/sim/simulator.h"
#include "tools/kiln/command_line.h"

// What the options that several subcommands share stand for: kernels, a device, a dtype.
namespace kiln::cli {

/// `own`, and --device, --target, --sms, --max-cluster, --dtype and --load.
std::vector<Option> with_common_options(std::vector<Option> own);

/// The kernels that a command can name: those of --load if it is given, and else the library's.
/// `library.NAME` is always the library's, so that a slip in a file's names never runs that one.
class Catalog {
 public:
  explicit Catalog(const CommandLine& line);

  /// Where two files share a name, the first is meant.
  const std::vector<Kernel>& kernels() const { return kernels_; }
  const Kernel& find(const std::string& name) const;

 private:
  std::vector<std::string> files_;
  std::vector<Kernel> kernels_;
};

/// `name` without `library.`.
std::string unqualified(const std::string& name);
/// `kernel` with the tunables that --config fixes.
Kernel configured(const Kernel& kernel, const CommandLine& line);

/// --device, or else the GPU if there is one that fits --target, or else the simulator.
std::shared_ptr<Device> open_device(const CommandLine& line, SimulatorOptions options = {});
/// --target, or else that of the device. It needs no GPU.
std::string chosen_target(const CommandLine& line);
/// Like `chosen_target`, but --target may be repeated, or be a list with commas.
std::vector<std::string> chosen_targets(const CommandLine& line);
/// --dtype.
std::optional<DType> chosen_dtype(const CommandLine& line);

}  // namespace kiln::cli
