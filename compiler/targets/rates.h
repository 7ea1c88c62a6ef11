#pragma once

#include "target.h"

namespace kiln {

/// How fast an SM's units work, in cycles of its clock. Schedules and tilings are ranked by
/// these.
struct Rates {
  double tensor_flops = 0;       ///< In a cycle, for 16-bit operands; 8-bit ones double it.
  double shared_bytes = 128;     ///< What products can read from shared memory in a cycle.
  double l2_bytes = 36;          ///< What each SM can fetch in a cycle while all do.
  double special_cycles = 8;     ///< For a warp's exponential or other special function.
  double product_latency = 120;  ///< From a product's last step to the end of the wait for it.
  double shuffle_latency = 30;
  double load_latency = 60;  ///< The part that a warp cannot fill with its other work.
  double turn_latency = 60;  ///< From passing a turn to the next warpgroup's start.
  int memory_bytes = 16;     ///< What the card's memory gives in a cycle, for each SM.
  int fetch_latency = 1850;  ///< Of a stage's copies, while all SMs fetch.
  int launch_latency = 3500;
};

constexpr Rates rates_of(const Target& target) {
  const bool is_consumer_card = target.shared_bytes < 128 * 1024;
  return {.tensor_flops = target.tensor_memory ? 8192.
                          : target.wgmma       ? 4096.
                          : is_consumer_card   ? 1024.
                                               : 2048.};
}

}  // namespace kiln
