#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "../device.h"

namespace kiln {

/// Memory traffic, counted as Nsight Compute does. A request is one instruction of one warp.
struct Traffic {
  uint64_t global_requests = 0;
  uint64_t sectors = 0;       ///< The 32-byte pieces that the global requests touch.
  uint64_t global_bytes = 0;  ///< What they ask for, and what bulk copies move.
  uint64_t shared_requests = 0;
  uint64_t bank_conflicts = 0;  ///< Passes through the banks beyond the fewest possible.
  uint64_t shared_bytes = 0;

  KILN_API Traffic& operator+=(const Traffic& other);
};

struct LineTraffic {
  std::string file;  ///< Empty if the PTX has no line information; `line` is then the PTX's.
  uint32_t line = 0;
  Traffic traffic;
};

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
  /// If set, receives each launch's traffic by source line, in order of file and line.
  std::function<void(std::string_view entry, std::span<const LineTraffic>)> count;
  /// The most blocks in a cluster, for a card that takes fewer than others of its target.
  int max_cluster = 16;
};

/// A device that runs PTX on the CPU. Its addresses are host addresses and its launches are
/// synchronous. A launch that goes wrong throws an `Error` of kind `finding`, whose message begins
/// with "race", "deadlock", "out-of-bounds", "uninitialized", "misaligned" or "missing-fence".
KILN_API std::unique_ptr<Device> make_simulator(const SimulatorOptions& options = {});

/// The process's simulator, with the default options.
KILN_API Device& simulator();

/// A table with a row for each line.
KILN_API std::string to_string(std::span<const LineTraffic> lines);

namespace detail {

/// What a caller needs to know to launch PTX that came with no launch plan.
struct EntrySignature {
  struct Parameter {
    size_t bytes = 0;
    std::string_view type;  ///< Such as "u64"; of the elements, for an array.
  };

  std::vector<Parameter> parameters;
  bool syncs_grid = false;  ///< It needs a cooperative launch.
  std::string_view target;  ///< The default one, or else the oldest that runs it.
};

KILN_API EntrySignature signature_of(std::string_view ptx, std::string_view entry);

}  // namespace detail
}  // namespace kiln
