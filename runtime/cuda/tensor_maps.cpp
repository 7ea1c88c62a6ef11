#include "runtime/cuda/tensor_maps.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "runtime/cuda/context.h"

namespace kiln::cuda {
namespace {

int tensor_map_type(DType type) {
  switch (type) {
    case i16:
    case u16: return 1;
    case u32: return 2;
    case i32: return 3;
    case u64: return 4;
    case i64: return 5;
    case f16: return 6;
    case f32: return 7;
    case f64: return 8;
    case bf16: return 9;
    case tf32: return 11;
    default: return 0;  // Bytes.
  }
}

bool same_map(const detail::TensorMapSpec& a, const detail::TensorMapSpec& b) {
  const auto all_of = [](const detail::TensorMapSpec& spec) {
    // Bound by position, so that a new member cannot be forgotten here.
    const auto& [dtype, rank, address, extents, byte_strides, box, swizzle_bytes, im2col, lower,
                 upper, steps] = spec;
    return std::tie(address, dtype, rank, extents, byte_strides, box, swizzle_bytes, im2col, lower,
                    upper, steps);
  };
  return all_of(a) == all_of(b);
}

/// With bit 85 of its map set, TMA can fault on a tensor that spans less than 128 KiB.
constexpr unsigned fault_byte = 10, fault_mask = 1U << 5;

bool has_fault_bit(const void* map) {
  return (static_cast<const uint8_t*>(map)[fault_byte] & fault_mask) != 0;
}

void clear_fault_bit(void* map) { static_cast<uint8_t*>(map)[fault_byte] &= ~fault_mask; }

/// The sum wraps as addresses do, so a map that uses that to end its rows early counts right too.
bool is_small(const detail::TensorMapSpec& spec) {
  uint64_t span = spec.extents[0] * size_of(spec.dtype);
  for (int axis = 1; axis < spec.rank; ++axis)
    span += (spec.extents[axis] - 1) * spec.byte_strides[axis - 1];
  return span < (128 << 10);
}

}  // namespace

void TensorMaps::encode(const detail::TensorMapSpec& spec, void* map) {
  const uint64_t hash = detail::mix(
      detail::mix(spec.box[1], reinterpret_cast<uintptr_t>(spec.address)), spec.extents[1]);
  const bool served = recent_.use(hash, [&](Encoded& recent) {
    if (same_map(recent.spec, spec)) {
      std::memcpy(map, recent.bytes.data(), recent.bytes.size());
    } else {
      encode_anew(spec, map);
      recent.spec = spec;
      std::memcpy(recent.bytes.data(), map, recent.bytes.size());
    }
  });
  if (!served) encode_anew(spec, map);
}

bool TensorMaps::move(void* map, void* address) const {
  const bool stays_clear = driver_sets_fault_bit(true) && !has_fault_bit(map);
  if (driver().move_tensor_map(map, address) != success) return false;
  if (stays_clear) clear_fault_bit(map);
  return true;
}

void TensorMaps::encode_anew(const detail::TensorMapSpec& spec, void* map) const {
  constexpr int no_interleave = 0, promote_128_bytes = 2, fill_with_zeros = 0;
  const int swizzle = std::min(spec.swizzle_bytes / 32, 3);
  const auto encode = [&](const Driver& api) {
    if (spec.im2col) {
      return api.encode_im2col_map(map, tensor_map_type(spec.dtype), spec.rank, spec.address,
                                   spec.extents.data(), spec.byte_strides.data(),
                                   spec.lower_corner.data(), spec.upper_corner.data(), spec.box[0],
                                   spec.box[1], spec.steps.data(), no_interleave, swizzle,
                                   promote_128_bytes, fill_with_zeros);
    }
    return api.encode_tensor_map(map, tensor_map_type(spec.dtype), spec.rank, spec.address,
                                 spec.extents.data(), spec.byte_strides.data(), spec.box.data(),
                                 spec.steps.data(), no_interleave, swizzle, promote_128_bytes,
                                 fill_with_zeros);
  };
  // Most threads have a context, so it is looked for only after a failure.
  if (encode(driver()) != success) check(encode(*ContextScope(ordinal_)), "making a tensor map");
  if (driver_sets_fault_bit(spec.im2col) && is_small(spec)) clear_fault_bit(map);
}

// A map is opaque, so it is left alone unless the driver is known for the fault. CUTLASS clears the
// bit up to CUDA 13.1, and on Blackwell the fault has been reported up to 13.3.
bool TensorMaps::driver_sets_fault_bit(bool im2col) const {
  return capability_ >= 100 ? driver().version <= 13030 : im2col && driver().version <= 13010;
}

}  // namespace kiln::cuda
