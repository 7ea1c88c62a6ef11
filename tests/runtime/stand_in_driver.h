#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/api.h"

namespace kiln::test {

/// Controls a libcuda.so.1 that runs nothing. It has an sm_90 GPU and an sm_80 one.
struct StandIn {
  int version = 13000;
  int major = 9;  ///< Of the first GPU.
  /// Which of its answers show that the GPU takes no more than 8 blocks in a cluster.
  enum class Narrow : uint8_t { no, by_attribute, by_largest_size, by_occupancy, by_error };
  Narrow narrow = Narrow::no;
  bool pools = true;
  /// As some drivers for CUDA 12 do, refuses to give a green stream's context directly.
  bool hides_green_contexts = false;
  int sticky_error = 0;
  bool logging = true;  ///< While false, the stand-in allocates nothing.
  std::vector<std::string> log;
  int launches = 0;
};

KILN_API StandIn& stand_in();
/// Beside each GPU's primary context, 0 and 1, the first has a green one of 8 SMs, with a stream of
/// its own, and one that MPS limits to 20.
inline constexpr int green_context = 2, limited_context = 4, green_stream = 9;
/// This thread's context, or -1.
KILN_API int stand_in_context();
KILN_API void set_stand_in_context(int number);
/// Until it is called with null, `stream` and all that wait for it are being captured.
KILN_API void capture_stand_in_stream(void* stream);

}  // namespace kiln::test
