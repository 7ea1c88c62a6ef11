#pragma once

#include <string>
#include <string_view>

namespace kiln::detail {

struct CudaModule {
  std::string ptx;
  std::string entry;  ///< The mangled name of the kernel that was asked for.
};

/// Compiles CUDA C++ with NVRTC, which is opened on first use, or takes the result from the disk
/// cache. `kernel` is a C++ expression such as "scale<float>". Throws NVRTC's first errors.
CudaModule compile_cuda(const std::string& source, const std::string& kernel,
                        std::string_view target);

}  // namespace kiln::detail
