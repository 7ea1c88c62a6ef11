#pragma once

#include <dlpack/dlpack.h>

#include <optional>

#include "runtime/dtype.h"

namespace kiln::detail {

constexpr DLDataType to_dlpack(DType type) {
  const auto code = [type] {
    if (type == boolean) return kDLBool;
    if (type == bf16) return kDLBfloat;
    if (type == e4m3) return kDLFloat8_e4m3fn;
    if (type == e5m2) return kDLFloat8_e5m2;
    if (is_float(type)) return kDLFloat;
    return is_signed(type) ? kDLInt : kDLUInt;
  }();
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(type)), 1};
}

constexpr std::optional<DType> from_dlpack(DLDataType type) {
  if (type.lanes != 1) return std::nullopt;
  for (DType candidate :
       {f32, bf16, f16, i32, i64, boolean, f64, e4m3, e5m2, i8, u8, i16, u16, u32, u64}) {
    const DLDataType known = to_dlpack(candidate);
    if (known.code == type.code && known.bits == type.bits) return candidate;
  }
  return std::nullopt;
}

}  // namespace kiln::detail
