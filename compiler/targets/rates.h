#pragma once

#include "target.h"

namespace kiln {

/// How fast an SM's units work, in cycles of its clock. Schedules are ranked by these.
struct Rates {
  double tensor_flops = 0;       ///< In a cycle, for 16-bit operands; 8-bit ones double it.
  double shared_bytes = 128;     ///< What products can read from shared memory in a cycle.
  double l2_bytes = 36;          ///< What each SM can fetch in a cycle while all do.
  double special_cycles = 8;     ///< For a warp's exponential or other special function.
  double product_latency = 120;  ///< From a product's last step to the end of the wait for it.
  double shuffle_latency = 30;
  double load_latency = 60;  ///< The part that a warp cannot fill with its other work.
  double turn_latency = 60;  ///< From passing a turn to the next warpgroup's start.
};

constexpr Rates rates_of(const Target& target) {
  return {.tensor_flops = target.tensor_memory ? 8192. : target.wgmma ? 4096. : 1024.};
}

}  // namespace kiln
