#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "kiln/runtime/dtype.h"

namespace kiln {

inline constexpr int max_rank = 8;

/// A view of the caller's memory. Strides count elements, and may be zero or negative.
struct KILN_API TensorView {
  static constexpr int host = -1;      ///< Host memory, which the simulator takes.
  static constexpr int unstated = -2;  ///< Taken to be on the stream's device.

  void* data = nullptr;
  DType dtype = f32;
  int rank = 0;
  std::array<int64_t, max_rank> shape{};
  std::array<int64_t, max_rank> strides{};
  int device = unstated;  ///< A GPU's ordinal, `host` or `unstated`.
  bool read_only = false;
};

/// Such as "bf16[128,64]".
KILN_API std::string describe(const TensorView& tensor);

namespace detail {

/// What compiled code may assume about a tensor's layout. The stride of an axis of extent 1 counts
/// as 0 throughout, and an empty tensor is classified as an aligned row-major one would be.
struct TensorClass {
  /// The last axis of stride 1; if there is none, the last of extent 1; else -1.
  int unit_axis = -1;
  bool aligned_base = false;     ///< The address is a multiple of 16.
  bool aligned_strides = false;  ///< Every other stride is a multiple of 16 bytes, and none is < 0.
  bool aligned_extent = false;   ///< The unit axis's extent is a multiple of 16 bytes.
  bool small = false;            ///< The element count and every |offset| are below 2^31 - 2^24.

  bool operator==(const TensorClass&) const = default;
};

KILN_API TensorClass classify(const TensorView& tensor);

}  // namespace detail
}  // namespace kiln
