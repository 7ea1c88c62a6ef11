#pragma once

#include <array>
#include <string>
#include <vector>

#include "kiln/runtime/api.h"

namespace kiln::test {

/// Controls a libcuda.so.1 that runs nothing. It has an sm_90 GPU and an sm_80 one.
struct StandIn {
  int version = 13000;
  int sticky_error = 0;
  bool logging = true;  ///< While false, the stand-in allocates nothing.
  std::vector<std::string> log;
  int launches = 0;
};

KILN_API StandIn& stand_in();
/// The GPU of this thread's context, or -1.
KILN_API int stand_in_context();
KILN_API void set_stand_in_context(int ordinal);
/// Until it is called with null, `stream` and all that wait for it are being captured.
KILN_API void capture_stand_in_stream(void* stream);

}  // namespace kiln::test
