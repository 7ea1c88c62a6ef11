#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "api.h"

namespace kiln {

/// Element types. Bundles store these numbers, so new ones go at the end.
enum class DType : uint8_t {
  boolean,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  f16,
  bf16,
  f32,
  f64,
  tf32,
  e4m3,
  e5m2
};
using enum DType;

constexpr int size_of(DType type) {
  switch (type) {
    case boolean:
    case i8:
    case u8:
    case e4m3:
    case e5m2: return 1;
    case i16:
    case u16:
    case f16:
    case bf16: return 2;
    case i32:
    case u32:
    case f32:
    case tf32: return 4;
    default: return 8;
  }
}
constexpr bool is_signed(DType type) { return type >= i8 && type <= i64; }
constexpr bool is_unsigned(DType type) { return type >= u8 && type <= u64; }
constexpr bool is_integer(DType type) { return is_signed(type) || is_unsigned(type); }
constexpr bool is_float(DType type) { return type >= f16; }

/// "bool", "i32", "bf16" and so on.
KILN_API std::string_view name_of(DType type);
KILN_API std::optional<DType> dtype_named(std::string_view name);

/// Writes `value` as one element, converted as by the language's `cast`.
KILN_API void encode(DType type, double value, void* element);
KILN_API double decode(DType type, const void* element);

}  // namespace kiln
