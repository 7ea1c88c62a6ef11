#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/runtime/device.h"

namespace kiln {

struct SimulatorOptions {
  std::string target = "sm_90a";
  /// Few, so that small problems go round a persistent kernel's loops.
  int sms = 4;
  /// Look for races, missing fences and uninitialized reads. Bounds, alignment and deadlocks are
  /// always checked.
  bool checks = true;
  /// Hold to the PTX ISA's letter, and refuse idioms that other libraries get away with.
  bool strict = true;
  /// How many instructions one warp may run before the launch is stopped as an endless loop.
  uint64_t step_limit = 10'000'000;
  /// Host threads that run blocks; 0 for one a core.
  int threads = 0;
  /// Receives what kernels print. If empty, the text goes to standard output.
  std::function<void(std::string_view)> print;
};

/// A device that runs PTX on the CPU. Its addresses are host addresses and its launches are
/// synchronous. A launch that goes wrong throws an `Error` of kind `finding`, whose message begins
/// with "race", "deadlock", "out-of-bounds", "uninitialized", "misaligned" or "missing-fence".
KILN_API std::unique_ptr<Device> make_simulator(const SimulatorOptions& options = {});

/// The process's simulator, with the default options.
KILN_API Device& simulator();

namespace detail {

/// What a caller needs to know to launch PTX that came with no launch plan.
struct EntrySignature {
  struct Parameter {
    size_t bytes = 0;
    std::string_view type;  ///< Such as "u64"; of the elements, for an array.
  };

  std::vector<Parameter> parameters;
  bool syncs_grid = false;  ///< It needs a cooperative launch.
};

/// `function` comes from a simulator's `load`.
KILN_API EntrySignature signature_of(Function function);

}  // namespace detail
}  // namespace kiln
