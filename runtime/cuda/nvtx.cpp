#include "runtime/cuda/nvtx.h"

#ifdef KILN_HAS_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace kiln::cuda {

#ifdef KILN_HAS_NVTX
NvtxRange::NvtxRange(const char* name) { nvtxRangePushA(name); }
NvtxRange::~NvtxRange() { nvtxRangePop(); }
#else
NvtxRange::NvtxRange(const char*) {}
NvtxRange::~NvtxRange() {}
#endif

}  // namespace kiln::cuda
