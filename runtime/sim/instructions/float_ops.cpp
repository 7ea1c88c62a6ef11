// Floating-point arithmetic. Approximate instructions give the correctly rounded result.
#include <cfenv>
#include <cmath>

#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

// clang-format off
enum Operation : uint8_t { add, sub, mul, fma, div, rcp, sqrt, rsqrt, sin, cos, lg2, ex2, tanh,
                           neg, abs, copysign, min, max };
constexpr std::string_view names[] = {"add", "sub", "mul", "fma", "div", "rcp", "sqrt", "rsqrt",
                                      "sin", "cos", "lg2", "ex2", "tanh", "neg", "abs", "copysign",
                                      "min", "max"};
// clang-format on

enum Flag : uint8_t { relu = 1, nan_wins = 2, xor_sign = 4, magnitudes = 8, approximate = 16 };

double evaluate(Operation operation, double a, double b, double c) {
  switch (operation) {
    case add: return a + b;
    case sub: return a - b;
    case mul: return a * b;
    case fma: return std::fma(a, b, c);
    case div: return a / b;
    case rcp: return 1 / a;
    case sqrt: return std::sqrt(a);
    case rsqrt: return 1 / std::sqrt(a);
    case sin: return std::sin(a);
    case cos: return std::cos(a);
    case lg2: return std::log2(a);
    case ex2: return std::exp2(a);
    default: return std::tanh(a);
  }
}

double evaluate_rounded(Operation operation, double a, double b, double c, Round round) {
  // Volatile, so that the arithmetic stays between the two changes of mode.
  volatile double operands[] = {a, b, c};
  std::fesetround(round == Round::zero   ? FE_TOWARDZERO
                  : round == Round::down ? FE_DOWNWARD
                                         : FE_UPWARD);
  const volatile double result = evaluate(operation, operands[0], operands[1], operands[2]);
  std::fesetround(FE_TONEAREST);
  return result;
}

Word double_arithmetic(const Instruction& in, Word a, Word b, Word c) {
  const auto operation = static_cast<Operation>(in.mode);
  if (!in.flush)
    return std::bit_cast<Word>(
        in.round == Round::nearest
            ? evaluate(operation, as_double(a), as_double(b), as_double(c))
            : evaluate_rounded(operation, as_double(a), as_double(b), as_double(c), in.round));
  // rcp and rsqrt .approx.ftz.f64 work on the upper words alone.
  const auto flushed = [](Word bits) {
    return bits & ((bits >> 52 & 0x7FF) == 0 ? Word{1} << 63 : ~low_bits(32));
  };
  const double result = evaluate(operation, as_double(flushed(a)), 0, 0);
  return std::isnan(result) ? Word{0x7FFFFFFF} << 32 : flushed(std::bit_cast<Word>(result));
}

Word extreme(const Instruction& in, Type type, Word a, Word b) {
  const Word sign = Word{1} << (bits_of(type) - 1), keep = in.flags & magnitudes ? ~sign : ~Word{0};
  const Word result =
      float_extreme(type, a & keep, b & keep, in.mode == max, in.flush, in.flags & nan_wins);
  if (!(in.flags & xor_sign) || std::isnan(to_double(type, result))) return result;
  return result | ((a ^ b) & sign);
}

Word scalar_arithmetic(const Instruction& in, Type type, Word a_bits, Word b_bits, Word c_bits) {
  const auto operation = static_cast<Operation>(in.mode);
  const Word sign = Word{1} << (bits_of(type) - 1);
  if (operation == copysign) return (a_bits & sign) | (b_bits & ~sign);
  if (operation >= min) {
    const Word result = extreme(in, type, a_bits, b_bits);
    return in.inputs == 3 ? extreme(in, type, result, c_bits) : result;
  }
  if (type == Type::f64)
    return operation == neg   ? a_bits ^ sign
           : operation == abs ? a_bits & ~sign
                              : double_arithmetic(in, a_bits, b_bits, c_bits);

  const Type narrow = in.source_type == Type::none ? type : in.source_type;
  const double a = to_double(narrow, a_bits, in.flush);
  const double b = to_double(operation == fma ? narrow : type, b_bits, in.flush);
  double result = 0;
  switch (operation) {
    case add: result = fused_for_rounding(a, 1, b, in.round); break;
    case sub: result = fused_for_rounding(a, 1, -b, in.round); break;
    case fma: result = fused_for_rounding(a, b, to_double(type, c_bits, in.flush), in.round); break;
    case neg: result = -a; break;
    case abs: result = std::abs(a); break;
    case div:  // The approximate form multiplies by a reciprocal that underflows for huge divisors.
      result =
          (in.flags & approximate) && std::abs(b) > 0x1p126 ? a * std::copysign(0.0, b) : a / b;
      break;
    default: result = evaluate(operation, a, b, 0);
  }
  if (in.saturate) result = result > 0 ? std::min(result, 1.0) : 0;
  if ((in.flags & relu) && result <= 0) result = 0;
  return from_double(type, result, {in.round, in.flush});
}

Word arithmetic(const Arguments& x) {
  const Type type = element_of(x.in.type);
  const Word low = scalar_arithmetic(x.in, type, x.a, x.b, x.c);
  if (!is_pair(x.in.type)) return low;
  const int bits = bits_of(type);
  return (low & low_bits(bits)) |
         scalar_arithmetic(x.in, type, x.a >> bits, x.b >> bits, x.c >> bits) << bits;
}

/// The common f32 forms, which the host does natively.
Handler fast_handler(const Instruction& in) {
  if (in.type != Type::f32 || in.round != Round::nearest || in.flush || in.saturate ||
      in.flags != 0 || in.source_type != Type::none)
    return nullptr;
  switch (in.mode) {
    case add:
      return lanewise([](Arguments x) { return from_float(as_float(x.a) + as_float(x.b)); });
    case sub:
      return lanewise([](Arguments x) { return from_float(as_float(x.a) - as_float(x.b)); });
    case mul:
      return lanewise([](Arguments x) { return from_float(as_float(x.a) * as_float(x.b)); });
    case div:
      return lanewise([](Arguments x) { return from_float(as_float(x.a) / as_float(x.b)); });
    case fma:
      return lanewise([](Arguments x) {
        return from_float(std::fma(as_float(x.a), as_float(x.b), as_float(x.c)));
      });
    case min:
    case max:
      return lanewise([](Arguments x) {
        const float a = as_float(x.a), b = as_float(x.b);
        const bool less = a < b || (a == b && std::signbit(a));
        return from_float(b != b || (a == a && less == (x.in.mode == min)) ? a : b);
      });
    default: return nullptr;
  }
}

Word test_class(const Arguments& x) {
  const int kind =
      x.in.type == Type::f64 ? std::fpclassify(as_double(x.a)) : std::fpclassify(as_float(x.a));
  switch (x.in.mode) {
    case 0: return kind != FP_INFINITE && kind != FP_NAN;
    case 1: return kind == FP_INFINITE;
    case 2: return kind != FP_NAN;
    case 3: return kind == FP_NAN;
    case 4: return kind == FP_NORMAL || kind == FP_ZERO;
    default: return kind == FP_SUBNORMAL;
  }
}

}  // namespace

double fused_doubles(double a, double b, double c, Round round) {
  return round == Round::nearest ? std::fma(a, b, c) : evaluate_rounded(fma, a, b, c, round);
}

bool decode_float(Decoder& d) {
  Instruction& in = d.in;
  if (d.opcode == "testp") {
    in.mode =
        d.require_one_of({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
    in.type = d.type({Type::f32, Type::f64});
    d.simple(1);
    d.emit(each_lane<test_class>);
    return true;
  }
  const auto* name =
      std::find(std::begin(names), std::end(names), d.opcode == "mad" ? "fma" : d.opcode);
  if (name == std::end(names)) return false;
  const auto operation = static_cast<Operation>(name - names);
  in.mode = operation;
  in.type =
      d.type({Type::f16, Type::f16x2, Type::bf16, Type::bf16x2, Type::f32, Type::f32x2, Type::f64});
  if (in.type == Type::f32 && operation <= fma && d.next_type() != Type::none)
    in.source_type = d.type({Type::f16, Type::bf16});
  if (in.type == Type::f32x2 || in.source_type != Type::none) d.require_sm(100);
  if (element_of(in.type) == Type::bf16 &&
      (operation <= mul || operation == ex2 || operation == tanh))
    d.require_sm(90);
  if (operation <= sqrt) d.take_rounding();
  if (operation <= fma) in.saturate = d.take("sat");
  if (operation == fma && d.take("relu")) in.flags |= relu;
  if (operation == div) d.take("full");
  if (operation >= div && operation <= tanh && d.take("approx")) in.flags |= approximate;
  if (operation >= min)
    in.flags |= (d.take("NaN") ? nan_wins : 0) | (d.take("xorsign") ? xor_sign : 0) |
                (d.take("abs") ? magnitudes : 0);
  in.flush = d.take("ftz");
  if (in.type == Type::f64 && operation != rcp && operation != rsqrt) in.flush = false;

  const bool three = operation == fma || (operation >= min && d.size() == 4);
  if (three && operation != fma) d.require_sm(100);
  d.simple(three ? 3 : operation <= div || operation >= copysign ? 2 : 1);
  const Handler fast = three && operation != fma ? nullptr : fast_handler(in);
  d.emit(fast != nullptr ? fast : each_lane<arithmetic>);
  return true;
}

}  // namespace kiln::sim
