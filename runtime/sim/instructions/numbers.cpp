#include "runtime/sim/instructions/numbers.h"

#include <algorithm>
#include <cmath>

namespace kiln::sim {
namespace {

struct Format {
  int exponent_bits, fraction_bits;
  Word largest, nan;

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
};

Format format_of(Type type) {
  switch (type) {
    case Type::e2m1: return {2, 1, 0x7, 0x7};
    case Type::e2m3: return {2, 3, 0x1F, 0x1F};
    case Type::e3m2: return {3, 2, 0x1F, 0x1F};
    case Type::e4m3: return {4, 3, 0x7E, 0x7F};
    case Type::e5m2: return {5, 2, 0x7B, 0x7F};
    case Type::f16: return {5, 10, 0x7BFF, 0x7FFF};
    case Type::bf16: return {8, 7, 0x7F7F, 0x7FFF};
    case Type::tf32: return {8, 10, 0x3FBFF, 0x3FFFF};
    default: return {8, 23, 0x7F7FFFFF, 0x7FFFFFFF};
  }
}

/// The bits of a finite, non-negative value; above `largest` if it overflows.
Word round_magnitude(const Format& format, double magnitude, Round round, bool negative) {
  if (magnitude == 0) return 0;
  const Word bits = std::bit_cast<Word>(magnitude);
  const int own_exponent = std::max(static_cast<int>(bits >> 52), 1) - 1023;
  const int exponent = std::max(own_exponent, format.least_exponent());
  const Word significand = (bits & low_bits(52)) | Word{bits >> 52 != 0} << 52;
  const int dropped = std::min(52 - format.fraction_bits + exponent - own_exponent, 60);
  const Word kept = significand >> dropped, lost = significand & low_bits(dropped);
  const Word half = Word{1} << (dropped - 1);
  const bool up = round == Round::nearest ? lost > half || (lost == half && (kept & 1))
                  : round == Round::away
                      ? lost >= half
                      : lost != 0 && round == (negative ? Round::down : Round::up);
  return (static_cast<Word>(exponent - format.least_exponent()) << format.fraction_bits) + kept +
         up;
}

/// For the formats that have no infinity or NaN.
double finite_to_double(const Format& format, Word bits) {
  const int exponent = bits >> format.fraction_bits & low_bits(format.exponent_bits);
  const double magnitude = std::ldexp(
      (bits & low_bits(format.fraction_bits)) | Word{exponent > 0} << format.fraction_bits,
      std::max(exponent, 1) - 1 + format.least_exponent() - format.fraction_bits);
  return bits >> (format.exponent_bits + format.fraction_bits) & 1 ? -magnitude : magnitude;
}

Word to_power_of_two(double magnitude, Rounding rounding) {
  constexpr int bias = 127, nan = 255;
  if (std::isnan(magnitude)) return nan;
  int exponent = 0;
  const double fraction = std::frexp(std::clamp(magnitude, 0x1p-127, 0x1p128), &exponent);
  return std::min(exponent - 1 + bias + (rounding.round == Round::up && fraction > 0.5),
                  nan - rounding.finite);
}

}  // namespace

double to_double(Type type, Word bits, bool flush) {
  double value = 0;
  switch (type) {
    case Type::f64: return as_double(bits);
    case Type::f32: value = as_float(bits); break;
    case Type::tf32: value = as_float(bits & ~low_bits(13)); break;
    case Type::bf16: value = as_float(bits << 16); break;
    case Type::f16: value = half_to_float(bits); break;
    case Type::e2m1:
    case Type::e2m3:
    case Type::e3m2: return finite_to_double(format_of(type), bits);
    case Type::ue8m0:
      return (bits & 0xFF) == 0xFF ? NAN : std::ldexp(1.0, static_cast<int>(bits & 0xFF) - 127);
    case Type::ue4m3: return to_double(Type::e4m3, bits & 0x7F);
    case Type::e5m2: return half_to_float(bits << 8);
    default:
      if ((bits & 0x7F) == 0x7F) return NAN;
      return half_to_float((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256;
  }
  const bool subnormal = std::abs(value) < (type == Type::f16 ? 0x1p-14 : 0x1p-126);
  return flush && subnormal ? std::copysign(0.0, value) : value;
}

Word from_double(Type type, double value, Rounding rounding) {
  if (type == Type::f64) return std::bit_cast<Word>(value);
  if (type == Type::ue8m0) return to_power_of_two(std::abs(value), rounding);
  const Format format = format_of(type);
  const int padding = type == Type::tf32 ? 13 : 0;
  if (std::isnan(value)) return format.nan << padding;
  const bool negative = std::signbit(value);
  Word magnitude = format.largest + 1;
  if (!std::isinf(value)) {
    magnitude = round_magnitude(format, std::abs(value), rounding.round, negative);
    const bool inward =
        rounding.round == Round::zero || rounding.round == (negative ? Round::up : Round::down);
    magnitude = std::min(magnitude, format.largest + !inward);
  }
  if (rounding.finite) magnitude = std::min(magnitude, format.largest);
  if (rounding.flush && magnitude >> format.fraction_bits == 0) magnitude = 0;
  return (Word{negative} << (format.exponent_bits + format.fraction_bits) | magnitude) << padding;
}

double fused_for_rounding(double a, double b, double c, Round round) {
  const double product = a * b, sum = product + c;
  if (sum == 0) return round == Round::down ? -(-product - c) : sum;
  if (!std::isfinite(sum)) return sum;
  const double part = sum - product;
  const double error = (product - (sum - part)) + (c - part);  // Knuth's two-sum.
  if (error == 0 || (std::bit_cast<Word>(sum) & 1)) return sum;
  return std::nextafter(sum, error > 0 ? INFINITY : -INFINITY);
}

Word float_extreme(Type type, Word a, Word b, bool maximum, bool flush, bool nan_wins) {
  const double x = to_double(type, a, flush), y = to_double(type, b, flush);
  if (std::isnan(x) || std::isnan(y)) return from_double(type, std::isnan(y) == nan_wins ? y : x);
  const bool less = x < y || (x == y && std::signbit(x));
  return from_double(type, less == maximum ? y : x);
}

Word reduce(Reduction reduction, Type type, Word old, Word value, bool flush) {
  if (is_pair(type)) {
    const Type half = element_of(type);
    return (reduce(reduction, half, old, value, flush) & 0xFFFF) |
           reduce(reduction, half, old >> 16, value >> 16, flush) << 16;
  }
  if (is_float(type) && reduction == Reduction::add) {
    const double x = to_double(type, old, flush), y = to_double(type, value, flush);
    return from_double(type, x + y, {.flush = flush});
  }
  if (is_float(type))
    return float_extreme(type, old, value, reduction == Reduction::max, flush, false);
  const Word x = extend(type, old), y = extend(type, value);
  const bool less = is_signed(type) ? static_cast<int64_t>(x) < static_cast<int64_t>(y) : x < y;
  switch (reduction) {
    case Reduction::add: return x + y;
    case Reduction::min: return less ? x : y;
    case Reduction::max: return less ? y : x;
    case Reduction::bit_and: return x & y;
    case Reduction::bit_or: return x | y;
    case Reduction::bit_xor: return x ^ y;
    case Reduction::inc: return less ? x + 1 : 0;
    case Reduction::dec: return x == 0 || x > y ? y : x - 1;
    default: return y;
  }
}

}  // namespace kiln::sim
