#include "runtime/cuda/nvtx.h"

#include <nvtx3/nvToolsExt.h>

namespace kiln::cuda {

NvtxRange::NvtxRange(const char* name) {
  // NVTX's own lazy start is a data race.
  [[maybe_unused]] static const bool started = (nvtxInitialize(nullptr), true);
  nvtxRangePushA(name);
}
NvtxRange::~NvtxRange() { nvtxRangePop(); }

}  // namespace kiln::cuda
