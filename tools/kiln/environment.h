#pragma once

#include <memory>

#include "kiln/runtime/kernel.h"
#include "kiln/runtime/sim/simulator.h"
#include "kiln/tools/kiln/command_line.h"

// What the options that several subcommands share stand for: kernels, a device, a dtype.
namespace kiln::cli {

/// `own`, and --device, --target, --sms, --max-cluster, --dtype and --load.
std::vector<Option> with_common_options(std::vector<Option> own);

/// The kernels that a command can name. Where two share a name, the first is meant.
std::vector<Kernel> available_kernels(const CommandLine& line);
const Kernel& find_kernel(const std::vector<Kernel>& kernels, const std::string& name);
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
