#pragma once

#include <bit>

#include "runtime/sim/ptx/types.h"

// Floating-point formats, as the GPU treats them.
namespace kiln::sim {

inline float as_float(Word bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }
inline double as_double(Word bits) { return std::bit_cast<double>(bits); }
/// The GPU's arithmetic gives one NaN, whatever went in.
inline Word from_float(float value) {
  return value != value ? 0x7FFFFFFF : std::bit_cast<uint32_t>(value);
}

inline float half_to_float(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7FFFU) << 13, sign = (bits & 0x8000U) << 16;
  if (magnitude >= 0x7C00U << 13) return as_float(sign | 0x7F800000 | magnitude);
  if (magnitude >= 0x400U << 13) return as_float(sign | (magnitude + (112U << 23)));
  return as_float(sign | std::bit_cast<uint32_t>(static_cast<float>(bits & 0x3FF) * 0x1p-24F));
}

/// Exact, for every scalar float type. With `flush`, subnormals count as zero.
double to_double(Type type, Word bits, bool flush = false);

struct Rounding {
  Round round = Round::nearest;
  bool flush = false;   ///< Subnormal results become zero.
  bool finite = false;  ///< Infinities and overflows become the largest finite number.
};
Word from_double(Type type, double value, Rounding rounding = {});

/// `a * b + c` for operands of at most 24 bits, with a last bit that stands for all lost bits: so
/// rounding the result to a narrower type is the same as rounding the exact one.
double fused_for_rounding(double a, double b, double c, Round round);

/// `a * b + c` in double precision, rounded once.
double fused_doubles(double a, double b, double c, Round round);

/// The operations of atom, red and cp.reduce.
enum class Reduction : uint8_t { add, min, max, bit_and, bit_or, bit_xor, inc, dec, exchange, cas };
Word reduce(Reduction reduction, Type type, Word old, Word value, bool flush);

/// IEEE's minimum or maximum number, in which -0 is less than 0.
Word float_extreme(Type type, Word a, Word b, bool maximum, bool flush, bool nan_wins);

}  // namespace kiln::sim
