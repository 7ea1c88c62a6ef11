#pragma once

#include <string>
#include <vector>

#include "kernel.h"

namespace kiln {

/// When the roles of each launch's first block work, and what they wait for.
struct Timeline {
  /// In the SM's cycles, from the block's start.
  struct Wait {
    int64_t begin = 0, end = 0;
    std::string cause;  ///< A barrier's name, or "products", "copies" or "threads".
    int stage = -1;     ///< The barrier's index.
    std::string where;  ///< The author's file and line.
  };
  /// The first warp of one copy of a role. Between its waits it works.
  struct Track {
    std::string entry, role;
    int64_t begin = 0, end = 0;
    std::vector<Wait> waits;
    bool complete = true;  ///< False if it waited more often than there was room to note.
  };

  std::vector<Track> tracks;
  double hertz = 1e9;  ///< The card's highest clock. The simulator's cycles show only an order.
};

/// Compiles the call's variant again with a timer around each wait, and runs it on copies of the
/// tensors, as `profile` does. The kernel's own variants never have timers.
KILN_API Timeline timeline(const Kernel& kernel, Device& device, const Call& call);

/// For each track, the part of its time that it waits for each cause.
KILN_API std::string describe(const Timeline& timeline);
/// Trace events in JSON, which Perfetto opens.
KILN_API std::string to_perfetto(const Timeline& timeline);
KILN_API std::string to_svg(const Timeline& timeline);

}  // namespace kiln
