#pragma once

#include "value.h"

// Elementwise operations. Math on floats narrower than f32 is done in f32 and rounded once.
namespace kiln {

enum class Rounding : uint8_t {
  standard,  ///< To nearest even; toward zero from float to integer.
  nearest_even,
  zero,
  down,
  up,
  approximate,  ///< The hardware's fast form, within a few units in the last place.
};

struct MathOptions {
  Rounding rounding = Rounding::standard;
  bool flush_to_zero = false;  ///< Of f32 subnormals.
};
/// As in `exp(x, fast)`.
inline constexpr MathOptions fast{Rounding::approximate, true};

/// Float to integer saturates, and NaN gives 0. A float that is too large becomes an infinity, or
/// NaN in e4m3, which has none. To bool is `x != 0`.
KILN_API Value cast(const Operand& x, DType type, Rounding rounding = Rounding::standard);
struct Saturate {};
inline constexpr Saturate saturate;
/// As in `cast(x, e4m3, saturate)`: what is too large, even an infinity, becomes the type's nearest
/// finite number. For fp8 this is the quicker cast.
KILN_API Value cast(const Operand& x, DType type, Saturate);
/// Where the sizes differ, the last axis shrinks or grows; low bits come first.
KILN_API Value bitcast(const Operand& x, DType type);
KILN_API Value where(const Operand& condition, const Operand& a, const Operand& b);

KILN_API Value add(const Operand& a, const Operand& b, MathOptions options);
KILN_API Value subtract(const Operand& a, const Operand& b, MathOptions options);
KILN_API Value multiply(const Operand& a, const Operand& b, MathOptions options);
KILN_API Value divide(const Operand& a, const Operand& b, MathOptions options);
/// `a * b + c`, rounded once. Plain `*` and `+` may be fused too; the functions above never are.
KILN_API Value fma(const Operand& a, const Operand& b, const Operand& c, MathOptions options = {});

/// Division that rounds up, for all signs.
KILN_API Value cdiv(const Operand& a, const Operand& b);
constexpr int64_t cdiv(std::integral auto a, std::integral auto b) {
  return a / b + (a % b != 0 && (a < 0) == (b < 0) ? 1 : 0);
}
/// Python's `//` and `%`.
KILN_API Value floor_div(const Operand& a, const Operand& b);
KILN_API Value floor_mod(const Operand& a, const Operand& b);
/// The high half of an integer product.
KILN_API Value multiply_high(const Operand& a, const Operand& b);
KILN_API Value popcount(const Operand& x);
KILN_API Value leading_zeros(const Operand& x);

enum class Nan : uint8_t { propagate, skip };
KILN_API Value minimum(const Operand& a, const Operand& b, Nan nan = Nan::propagate);
KILN_API Value maximum(const Operand& a, const Operand& b, Nan nan = Nan::propagate);
KILN_API Value clamp(const Operand& x, const Operand& low, const Operand& high);
KILN_API Value abs(const Operand& x);
KILN_API Value isnan(const Operand& x);
KILN_API Value isinf(const Operand& x);

KILN_API Value sqrt(const Operand& x, MathOptions options = {});
KILN_API Value rsqrt(const Operand& x, MathOptions options = {});
KILN_API Value exp(const Operand& x, MathOptions options = {});
KILN_API Value exp2(const Operand& x, MathOptions options = {});
KILN_API Value log(const Operand& x, MathOptions options = {});
KILN_API Value log2(const Operand& x, MathOptions options = {});
KILN_API Value sin(const Operand& x, MathOptions options = {});
KILN_API Value cos(const Operand& x, MathOptions options = {});
KILN_API Value tanh(const Operand& x, MathOptions options = {});
KILN_API Value sigmoid(const Operand& x, MathOptions options = {});
KILN_API Value tan(const Operand& x);
KILN_API Value sinh(const Operand& x);
KILN_API Value cosh(const Operand& x);
KILN_API Value erf(const Operand& x);
KILN_API Value expm1(const Operand& x);
KILN_API Value log1p(const Operand& x);
KILN_API Value floor(const Operand& x);
KILN_API Value ceil(const Operand& x);
/// To the nearest integer, ties to even.
KILN_API Value round(const Operand& x);
KILN_API Value pow(const Operand& base, const Operand& exponent);
KILN_API Value atan2(const Operand& y, const Operand& x);

/// Promises that the integer scalar `x` is a multiple of `divisor`, which allows wider accesses.
KILN_API Value assume_multiple(const Operand& x, int64_t divisor);

}  // namespace kiln
