#pragma once

#include <array>

#include "runtime/device.h"
#include "runtime/sim/ptx/types.h"

namespace kiln::sim {

/// The simulator's own form of the 128 opaque bytes. Codes are those of tensormap.replace, and a
/// kernel may build a map from zeros, so each use checks it.
struct TensorMap {
  static constexpr int max_rank = 5;

  uint64_t address = 0;
  std::array<uint64_t, max_rank - 1> byte_strides{};
  std::array<uint64_t, max_rank> extents{};
  std::array<uint32_t, max_rank> box{};
  std::array<uint8_t, max_rank> element_strides{};
  uint8_t last_axis = 0;
  uint8_t type_code = 0, swizzle_code = 0, interleave_code = 0, fills_with_nan = 0;
  uint8_t is_im2col = 0;  ///< Then `box` starts with the channels and the pixels.
  std::array<uint8_t, 5> unused{};
  std::array<int16_t, max_rank - 2> lower_corner{}, upper_corner{};

  int rank() const { return last_axis + 1; }
  Type type() const;
  int element_bits() const;
  /// Whether each 16 elements of 4 or 6 bits get 16 bytes of shared memory.
  bool is_padded() const { return type_code >= 14; }
  uint32_t swizzle() const { return swizzle_code == 0 ? 0 : 16U << swizzle_code; }
  /// The first of the driver's rules that the map breaks, or null.
  const char* broken_rule() const;
};
static_assert(sizeof(TensorMap) == 128);

void encode_tensor_map(const detail::TensorMapSpec& spec, void* bytes);

}  // namespace kiln::sim
