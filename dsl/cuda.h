#pragma once

#include <array>
#include <optional>
#include <string>

#include "core/host.h"

// CUDA C++ inside a kernel, compiled by NVRTC. It may include the toolkit's headers.
namespace kiln {

/// Applies the `__device__` function `name` of `source` to each element of the operands, which
/// broadcast. It is inlined, and must have no side effects. Operands and result convert as in C++.
KILN_API Value call_cuda(const std::string& source, const std::string& name, DType result,
                         const Values& operands, Location where = Location::current());

struct CudaLaunchOptions {
  Grid grid;
  std::array<int, 3> block{256, 1, 1};  ///< In threads; an axis left out is 1.
  int shared_bytes = 0;                 ///< Dynamic shared memory.
  /// The kernel is passed the strides that it needs. Otherwise a call whose tensors are not dense
  /// and row-major is refused.
  bool strided = false;
};

/// A host value, or a tensor for a pointer. A tensor counts as written unless that is to `const`.
struct CudaArgument {
  CudaArgument(const Tensor& passed) : tensor(passed) {}
  CudaArgument(const Value& passed) : value(passed) {}
  CudaArgument(detail::Number auto passed) : value(passed) {}

  std::optional<Tensor> tensor;
  Value value;
};

/// Like `launch`, for the `__global__` function `name` of `source`, which may be an instance such
/// as "scale<float>". Its parameters are pointers and numbers, and the arguments are held to them.
KILN_API void launch_cuda(const std::string& source, const std::string& name,
                          const CudaLaunchOptions& options,
                          const std::vector<CudaArgument>& arguments,
                          Location where = Location::current());

}  // namespace kiln
