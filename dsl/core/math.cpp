#include "dsl/core/math.h"

#include <numbers>

#include "dsl/core/debug.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

/// Operands in f32 or f64, and the type that their result is rounded to.
struct Reals {
  Reals(Location where, const Values& given) {
    Trace::at(where);
    result = common_type(given);
    if (!is_float(result) || result == tf32) result = f32;
    working = working_type(result);
    for (const Value& value : given) values.push_back(cast(value, working));
  }

  Value round(const Value& exact) const { return cast(exact, result); }
  bool is_fast(MathOptions options) const {
    return options.rounding == Rounding::approximate && working == f32;
  }

  Value instruction(std::string_view name, MathOptions options) const {
    std::string text =
        fmt::format("{}{}.{} $0", name, options.flush_to_zero && working == f32 ? ".ftz" : "",
                    name_of(working));
    for (size_t i = 1; i <= values.size(); ++i) text += fmt::format(", ${}", i);
    return map_elements(text + ";", working, values);
  }

  /// An instruction that has all four roundings, and maybe an approximate form.
  Value rounded(std::string_view name, MathOptions options, bool has_fast_form = false) const {
    const char* mode = has_fast_form && is_fast(options)    ? "approx"
                       : options.rounding == Rounding::zero ? "rz"
                       : options.rounding == Rounding::down ? "rm"
                       : options.rounding == Rounding::up   ? "rp"
                                                            : "rn";
    const bool directed = options.rounding != Rounding::approximate;
    return cast(instruction(fmt::format("{}.{}", name, mode), options), result,
                directed ? options.rounding : Rounding::standard);
  }

  Value library(std::string_view name, MathOptions options = {}) const {
    if (options.rounding >= Rounding::zero && options.rounding <= Rounding::up)
      reject("{} has no directed rounding", name);
    const auto flushed = [&](const Value& x) {
      return options.flush_to_zero && working == f32
                 ? map_elements("add.rn.ftz.f32 $0, $1, 0f80000000;", f32, {x})
                 : x;
    };
    Values inputs;
    for (const Value& value : values) inputs.push_back(flushed(value));
    return round(flushed(
        map_elements(fmt::format("__nv_{}{}", name, working == f32 ? "f" : ""), working, inputs)));
  }

  /// `after * fast_name(before * x)` where that is allowed, and else the library's function.
  Value either(std::string_view name, std::string_view fast_name, MathOptions options,
               double before = 1, double after = 1) {
    if (!is_fast(options)) return library(name, options);
    if (before != 1) values[0] = values[0] * before;
    const Value raw = instruction(fmt::format("{}.approx", fast_name), options);
    return round(after != 1 ? raw * after : raw);
  }

  Values values;
  DType result = f32, working = f32;
};

Value to_whole(const Operand& x, std::string_view mode) {
  if (!is_float(x.dtype())) return x;
  const Reals reals(x.where, {x});
  return reals.round(reals.instruction(fmt::format("cvt.{}.{}", mode, name_of(reals.working)), {}));
}

/// Whether the division that left `rest` rounded up, as it does when it truncates below zero.
Value is_past_floor(const Value& rest, const Value& divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

Value with_sign_of(const Value& sign, const Value& x) {
  return map_elements(fmt::format("copysign.{} $0, $1, $2;", name_of(x.dtype())), x.dtype(),
                      {sign, x});
}

/// As Python's `//`. It starts from the remainder, since `a / b` may round up to a whole number.
Value floor_quotient(const Value& a, const Value& b) {
  const Value rest = a % b, plain = a / b, near = (a - rest) / b - is_past_floor(rest, b);
  const Value below = floor(near), whole = below + (near - below > 0.5);
  return where(b == 0, plain, with_sign_of(plain, whole));
}

Value count_bits(const Operand& x, const char* name, const char* instruction) {
  Trace::at(x.where);
  if (!is_integer(x.dtype())) reject("{} needs integers, not {}", name, to_string(x));
  const int bytes = std::max(4, size_of(x.dtype()));
  const Value bits =
      cast(bitcast(x, unsigned_of_size(size_of(x.dtype()))), unsigned_of_size(bytes));
  return map_elements(fmt::format("{}.b{} $0, $1;", instruction, 8 * bytes), i32, {bits});
}

}  // namespace

Value add(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded("add", options);
}
Value subtract(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded("sub", options);
}
Value multiply(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded("mul", options);
}
Value divide(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded("div", options, true);
}

Value fma(const Operand& a, const Operand& b, const Operand& c, MathOptions options) {
  if (!is_float(common_type({a, b, c}))) return a * b + c;
  return Reals(a.where, {a, b, c}).rounded("fma", options);
}

Value cdiv(const Operand& a, const Operand& b) {
  if (is_float(common_type({a, b}))) return ceil(a / b);
  const Value rest = a % b;
  // Division truncates, so it has rounded down only where the remainder has the divisor's sign.
  return a / b + (constant_of(b).value_or(0) > 0 ? rest > 0 : rest != 0 && (rest < 0) == (b < 0));
}

Value floor_div(const Operand& a, const Operand& b) {
  if (is_float(common_type({a, b}))) {
    const Reals reals(a.where, {a, b});
    return reals.round(floor_quotient(reals.values[0], reals.values[1]));
  }
  return a / b - is_past_floor(a % b, b);
}

Value floor_mod(const Operand& a, const Operand& b) {
  const DType type = common_type({a, b});
  if (!is_float(type)) {
    const Value rest = a % b;
    return where(is_past_floor(rest, b), rest + b, rest);
  }
  const Reals reals(a.where, {a, b});
  const Value &divisor = reals.values[1], rest = reals.values[0] % divisor;
  return reals.round(
      with_sign_of(divisor, where(is_past_floor(rest, divisor), rest + divisor, rest)));
}

Value multiply_high(const Operand& a, const Operand& b) {
  Trace::at(a.where);
  const DType type = common_type({a, b});
  if (!is_integer(type))
    reject("multiply_high needs integers, not {} and {}", to_string(a), to_string(b));
  if (size_of(type) < 4)
    return cast(cast(cast(a, type), i64) * cast(b, type) >> 8 * size_of(type), type);
  return map_elements(
      fmt::format("mul.hi.{}{} $0, $1, $2;", is_signed(type) ? 's' : 'u', 8 * size_of(type)), type,
      {cast(a, type), cast(b, type)});
}

Value popcount(const Operand& x) { return count_bits(x, "popcount", "popc"); }

Value leading_zeros(const Operand& x) {
  return count_bits(x, "leading_zeros", "clz") - std::max(0, 32 - 8 * size_of(x.dtype()));
}

Value clamp(const Operand& x, const Operand& low, const Operand& high) {
  return minimum(maximum(x, low), high);
}

Value abs(const Operand& x) {
  if (!is_float(x.dtype())) return is_signed(x.dtype()) ? maximum(x, -x) : Value(x);
  const Reals reals(x.where, {x});
  return reals.round(reals.instruction("abs", {}));
}

Value isnan(const Operand& x) { return x != x; }  // NOLINT(misc-redundant-expression)

Value isinf(const Operand& x) { return abs(Reals(x.where, {x}).values[0]) == infinity; }

Value sqrt(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).rounded("sqrt", options, true);
}
Value rsqrt(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either("rsqrt", "rsqrt", options);
}
Value exp(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either("exp", "ex2", options, std::numbers::log2e);
}
Value exp2(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either("exp2", "ex2", options);
}
Value log(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either("log", "lg2", options, 1, std::numbers::ln2);
}
Value log2(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either("log2", "lg2", options);
}
Value sin(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either("sin", "sin", options);
}
Value cos(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either("cos", "cos", options);
}

Value tanh(const Operand& x, MathOptions options) {
  Reals reals(x.where, {x});
  options.flush_to_zero &= !reals.is_fast(options);  // The instruction has no such form.
  return reals.either("tanh", "tanh", options);
}

Value sigmoid(const Operand& x, MathOptions options) {
  Reals reals(x.where, {x});
  reals.values[0] = 1 + exp(-reals.values[0], options);
  return reals.rounded("rcp", options, true);
}

Value tan(const Operand& x) { return Reals(x.where, {x}).library("tan"); }
Value sinh(const Operand& x) { return Reals(x.where, {x}).library("sinh"); }
Value cosh(const Operand& x) { return Reals(x.where, {x}).library("cosh"); }
Value erf(const Operand& x) { return Reals(x.where, {x}).library("erf"); }
Value expm1(const Operand& x) { return Reals(x.where, {x}).library("expm1"); }
Value log1p(const Operand& x) { return Reals(x.where, {x}).library("log1p"); }
Value floor(const Operand& x) { return to_whole(x, "rmi"); }
Value ceil(const Operand& x) { return to_whole(x, "rpi"); }
Value round(const Operand& x) { return to_whole(x, "rni"); }
Value pow(const Operand& base, const Operand& exponent) {
  return Reals(base.where, {base, exponent}).library("pow");
}
Value atan2(const Operand& y, const Operand& x) { return Reals(y.where, {y, x}).library("atan2"); }

Value assume_multiple(const Operand& x, int64_t divisor) {
  Trace& trace = Trace::at(x.where);
  const Value index = as_index(x, "assume_multiple");
  if (divisor < 1) reject("assume_multiple: the divisor must be positive");
  if (constant_of(index) || ir::is_multiple_of(trace.get(index), divisor)) return index;
  return trace.wrap(
      trace.compute<ir::AssumeOp>(trace.type_of(index.dtype()), trace.get(index), divisor),
      index.dtype());
}

}  // namespace kiln
