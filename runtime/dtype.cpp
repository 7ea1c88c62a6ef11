#include "runtime/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace kiln {
namespace {

constexpr std::array<std::string_view, 16> names = {"bool", "i8",   "i16",  "i32", "i64",  "u8",
                                                    "u16",  "u32",  "u64",  "f16", "bf16", "f32",
                                                    "f64",  "tf32", "e4m3", "e5m2"};

/// A float format narrower than f32. Codes leave out the sign bit.
struct Format {
  int exponent_bits, mantissa_bits;
  uint32_t largest;  ///< The largest finite code. The next is infinity, or else NaN.
  bool has_infinity;
  bool ties_away = false;  ///< From zero, as the GPU rounds to tf32; else to even.

  int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
};

constexpr Format half{5, 10, 0x7bff, true};
constexpr Format bfloat{8, 7, 0x7f7f, true};
constexpr Format tensor_float{8, 10, 0x3fbff, true, true};
constexpr Format fp8_e4m3{4, 3, 0x7e, false};
constexpr Format fp8_e5m2{5, 2, 0x7b, true};
constexpr int tf32_padding = 13;

// Straight from the double: going through float would round twice.
uint32_t narrow(const Format& format, double value) {
  const uint32_t sign = std::signbit(value) ? format.sign_bit() : 0;
  if (std::isnan(value)) return sign | (format.sign_bit() - 1);
  const auto bits = std::bit_cast<uint64_t>(std::abs(value));
  const int exponent = static_cast<int>(bits >> 52) - 1023;
  const int above_subnormal = exponent - format.min_exponent();
  const int dropped = 52 - format.mantissa_bits + std::max(0, -above_subnormal);
  if (dropped > 53) return sign;
  const uint64_t significand = (bits & ((1ULL << 52) - 1)) | (1ULL << 52);
  const uint64_t tie_up = format.ties_away ? 1 : (significand >> dropped) & 1;
  const uint64_t rounded = (significand + (1ULL << (dropped - 1)) - 1 + tie_up) >> dropped;
  // The leading one, and any carry from rounding, add themselves to the exponent field.
  const uint64_t code =
      (static_cast<uint64_t>(std::max(0, above_subnormal)) << format.mantissa_bits) + rounded;
  return sign | static_cast<uint32_t>(std::min<uint64_t>(code, format.largest + 1));
}

double widen(const Format& format, uint32_t bits) {
  const uint32_t code = bits & (format.sign_bit() - 1);
  double magnitude = std::numeric_limits<double>::quiet_NaN();
  if (code <= format.largest) {
    const int above_subnormal = std::max(0, static_cast<int>(code >> format.mantissa_bits) - 1);
    const int exponent = format.min_exponent() + above_subnormal - format.mantissa_bits;
    magnitude = (code - (above_subnormal << format.mantissa_bits)) *
                std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
  } else if (format.has_infinity && code == format.largest + 1) {
    magnitude = std::numeric_limits<double>::infinity();
  }
  return (bits & format.sign_bit()) != 0 ? -magnitude : magnitude;
}

template <class T>
void write(void* element, T value) {
  std::memcpy(element, &value, sizeof value);
}

template <class T>
T read(const void* element) {
  T value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

// As the GPU converts: towards zero, saturating, and NaN to 0.
template <class T>
void write_integer(void* element, double value) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(value)) return write<T>(element, 0);
  if (value <= static_cast<double>(Limits::min())) return write(element, Limits::min());
  if (value >= static_cast<double>(Limits::max())) return write(element, Limits::max());
  write(element, static_cast<T>(value));
}

}  // namespace

std::string_view name_of(DType type) {
  const auto index = static_cast<size_t>(type);
  return index < names.size() ? names[index] : "?";
}

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<DType>(found - names.begin());
}

void encode(DType type, double value, void* element) {
  switch (type) {
    case boolean: return write<uint8_t>(element, value != 0);
    case i8: return write_integer<int8_t>(element, value);
    case i16: return write_integer<int16_t>(element, value);
    case i32: return write_integer<int32_t>(element, value);
    case i64: return write_integer<int64_t>(element, value);
    case u8: return write_integer<uint8_t>(element, value);
    case u16: return write_integer<uint16_t>(element, value);
    case u32: return write_integer<uint32_t>(element, value);
    case u64: return write_integer<uint64_t>(element, value);
    case f16: return write<uint16_t>(element, narrow(half, value));
    case bf16: return write<uint16_t>(element, narrow(bfloat, value));
    case f32: return write(element, static_cast<float>(value));
    case f64: return write(element, value);
    case tf32: return write<uint32_t>(element, narrow(tensor_float, value) << tf32_padding);
    case e4m3: return write<uint8_t>(element, narrow(fp8_e4m3, value));
    case e5m2: return write<uint8_t>(element, narrow(fp8_e5m2, value));
  }
}

double decode(DType type, const void* element) {
  switch (type) {
    case boolean: return read<uint8_t>(element) != 0;
    case i8: return read<int8_t>(element);
    case i16: return read<int16_t>(element);
    case i32: return read<int32_t>(element);
    case i64: return static_cast<double>(read<int64_t>(element));
    case u8: return read<uint8_t>(element);
    case u16: return read<uint16_t>(element);
    case u32: return read<uint32_t>(element);
    case u64: return static_cast<double>(read<uint64_t>(element));
    case f16: return widen(half, read<uint16_t>(element));
    case bf16: return widen(bfloat, read<uint16_t>(element));
    case f32:
    case tf32: return read<float>(element);
    case f64: return read<double>(element);
    case e4m3: return widen(fp8_e4m3, read<uint8_t>(element));
    case e5m2: return widen(fp8_e5m2, read<uint8_t>(element));
  }
  return 0;
}

}  // namespace kiln
