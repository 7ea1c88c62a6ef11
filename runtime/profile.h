#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernel.h"

namespace kiln {

/// How one launch of a call fills an SM.
struct LaunchProfile {
  std::string entry;
  int64_t blocks = 0;
  int threads = 0, registers = 0, spilled_bytes = 0, shared_bytes = 0;
  int blocks_per_sm = 0;
  double occupancy = 0;    ///< The part of an SM's warps that those blocks have.
  std::string limited_by;  ///< "registers", "shared memory", "threads" or "blocks".
};

/// A call's place on its card's roofline. The peaks are those of the card's highest clocks.
struct Roofline {
  double peak_flops = 0;  ///< A second, for the units and the type that the kernel multiplies in.
  double peak_bytes = 0;  ///< A second.
  bool memory_bound = false;
  double attained = 0;  ///< The least time that the work could take, over the time taken.
};

struct Profile {
  std::string device;
  Work work;                         ///< If none is declared, the bytes are those of its tensors.
  std::optional<double> seconds;     ///< The median of a call, on a GPU.
  std::optional<Roofline> roofline;  ///< On a GPU.
  std::vector<LaunchProfile> launches;
  std::vector<std::string> warnings;
};

/// Times the call for about `seconds`, on copies of its tensors, which are made up where they have
/// no address. The simulator runs it once, for its `SimulatorOptions::count`, and gives no time.
KILN_API Profile profile(const Kernel& kernel, Device& device, const Call& call,
                         double seconds = 0.25);
/// A few lines for a person to read.
KILN_API std::string describe(const Profile& profile);

}  // namespace kiln
