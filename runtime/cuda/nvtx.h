#pragma once

namespace kiln::cuda {

/// Marks its lifetime on Nsight's timeline. With no tool attached it only tests a pointer, and it
/// does nothing in a build that found no NVTX header.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace kiln::cuda
