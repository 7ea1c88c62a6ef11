#include "dsl/core/math.h"

#include <numbers>

#include "dsl/core/debug.h"
#include "dsl/trace/derivatives.h"
#include "dsl/trace/elementwise.h"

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

  /// An operation that has all four roundings, and maybe an approximate form.
  template <class Op>
  Value rounded(MathOptions options, bool has_fast_form = false) const {
    const Rounding exact =
        options.rounding == Rounding::approximate ? Rounding::standard : options.rounding;
    return cast(elementwise<Op>(working, values,
                                has_fast_form && is_fast(options) ? Rounding::approximate : exact,
                                options.flush_to_zero && working == f32),
                result, exact);
  }

  template <class Op>
  Value exactly(MathOptions options = {}) const {
    if (options.rounding >= Rounding::zero && options.rounding <= Rounding::up)
      reject("{} has no directed rounding", Op::getOperationName().split('.').second.str());
    const auto flushed = [&](const Value& x) {
      return options.flush_to_zero && working == f32
                 ? elementwise<arith::AddFOp>(f32, {x, -0.0}, Rounding::standard, true)
                 : x;
    };
    Values inputs;
    for (const Value& value : values) inputs.push_back(flushed(value));
    return round(flushed(elementwise<Op>(working, inputs)));
  }

  /// `after * Fast(before * x)`, approximately, where that is allowed.
  template <class Op, class Fast = Op>
  Value either(MathOptions options, double before = 1, double after = 1) const {
    if (!is_fast(options)) return exactly<Op>(options);
    const Value raw = elementwise<Fast>(f32, {before != 1 ? values[0] * before : values[0]},
                                        Rounding::approximate, options.flush_to_zero);
    return round(after != 1 ? raw * after : raw);
  }

  Values values;
  DType result = f32, working = f32;
};

template <class Op>
Value to_whole(const Operand& x) {
  return is_float(x.dtype()) ? Reals(x.where, {x}).exactly<Op>() : Value(x);
}

/// Whether the division that left `rest` rounded up, as it does when it truncates below zero.
Value is_past_floor(const Value& rest, const Value& divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

Value with_sign_of(const Value& sign, const Value& x) {
  return elementwise<math::CopySignOp>(x.dtype(), {x, sign});
}

/// As Python's `//`. It starts from the remainder, since `a / b` may round up to a whole number.
Value floor_quotient(const Value& a, const Value& b) {
  const Value rest = a % b, plain = a / b, near = (a - rest) / b - is_past_floor(rest, b);
  const Value below = floor(near), whole = below + (near - below > 0.5);
  return where(b == 0, plain, with_sign_of(plain, whole));
}

template <class Op>
Value count_bits(const Operand& x, const char* name) {
  Trace::at(x.where);
  if (!is_integer(x.dtype())) reject("{} needs integers, not {}", name, to_string(x));
  const int bytes = std::max(4, size_of(x.dtype()));
  const Value bits =
      cast(bitcast(x, unsigned_of_size(size_of(x.dtype()))), unsigned_of_size(bytes));
  return cast(elementwise<Op>(bits.dtype(), {bits}), i32);
}

}  // namespace

Value add(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded<arith::AddFOp>(options);
}
Value subtract(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded<arith::SubFOp>(options);
}
Value multiply(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded<arith::MulFOp>(options);
}
Value divide(const Operand& a, const Operand& b, MathOptions options) {
  return Reals(a.where, {a, b}).rounded<arith::DivFOp>(options, true);
}

Value fma(const Operand& a, const Operand& b, const Operand& c, MathOptions options) {
  if (!is_float(common_type({a, b, c}))) return a * b + c;
  return Reals(a.where, {a, b, c}).rounded<math::FmaOp>(options);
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
  const Values operands{cast(a, type), cast(b, type)};
  return is_signed(type) ? elementwise<arith::MulSIExtendedOp>(type, operands)
                         : elementwise<arith::MulUIExtendedOp>(type, operands);
}

Value popcount(const Operand& x) { return count_bits<math::CtPopOp>(x, "popcount"); }

Value leading_zeros(const Operand& x) {
  return count_bits<math::CountLeadingZerosOp>(x, "leading_zeros") -
         std::max(0, 32 - 8 * size_of(x.dtype()));
}

Value clamp(const Operand& x, const Operand& low, const Operand& high) {
  if (!Trace::active() || tracing().open_tapes == 0) return minimum(maximum(x, low), high);
  // At a bound x takes all of the gradient, which a maximum would share.
  const Value raised = where(x < low || isnan(low), low, x);
  return where(raised > high || isnan(high), high, raised);
}

Value abs(const Operand& x) {
  if (!is_float(x.dtype())) return is_signed(x.dtype()) ? maximum(x, -x) : Value(x);
  return Reals(x.where, {x}).exactly<math::AbsFOp>();
}

Value isnan(const Operand& x) { return x != x; }  // NOLINT(misc-redundant-expression)

Value isinf(const Operand& x) { return abs(Reals(x.where, {x}).values[0]) == infinity; }

Value sqrt(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).rounded<math::SqrtOp>(options, true);
}
Value rsqrt(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either<math::RsqrtOp>(options);
}
Value exp(const Operand& x, MathOptions options) {
  const auto function = [&](const Value& v) {
    return Reals(x.where, {v}).either<math::ExpOp, math::Exp2Op>(options, std::numbers::log2e);
  };
  // The fast form scales its operand, which a derived gradient would do and undo.
  return with_slope(function, x,
                    [](const Value& g, const Value&, const Value& y) { return g * y; });
}
Value exp2(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either<math::Exp2Op>(options);
}
Value log(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either<math::LogOp, math::Log2Op>(options, 1, std::numbers::ln2);
}
Value log2(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either<math::Log2Op>(options);
}
Value sin(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either<math::SinOp>(options);
}
Value cos(const Operand& x, MathOptions options) {
  return Reals(x.where, {x}).either<math::CosOp>(options);
}

Value tanh(const Operand& x, MathOptions options) {
  const Reals reals(x.where, {x});
  options.flush_to_zero &= !reals.is_fast(options);  // The instruction has no such form.
  return reals.either<math::TanhOp>(options);
}

Value sigmoid(const Operand& x, MathOptions options) {
  const auto function = [&](const Value& v) {
    Reals reals(x.where, {v});
    reals.values = {cast(1, reals.working), 1 + exp(-reals.values[0], options)};
    return reals.rounded<arith::DivFOp>(options, true);
  };
  // Derived, the gradient would be NaN where the exponential overflows.
  return with_slope(function, x,
                    [](const Value& g, const Value&, const Value& y) { return g * y * (1 - y); });
}

Value tan(const Operand& x) { return Reals(x.where, {x}).exactly<math::TanOp>(); }
Value sinh(const Operand& x) { return Reals(x.where, {x}).exactly<math::SinhOp>(); }
Value cosh(const Operand& x) { return Reals(x.where, {x}).exactly<math::CoshOp>(); }
Value erf(const Operand& x) { return Reals(x.where, {x}).exactly<math::ErfOp>(); }
Value expm1(const Operand& x) { return Reals(x.where, {x}).exactly<math::ExpM1Op>(); }
Value log1p(const Operand& x) { return Reals(x.where, {x}).exactly<math::Log1pOp>(); }
Value floor(const Operand& x) { return to_whole<math::FloorOp>(x); }
Value ceil(const Operand& x) { return to_whole<math::CeilOp>(x); }
Value round(const Operand& x) { return to_whole<math::RoundEvenOp>(x); }
Value pow(const Operand& base, const Operand& exponent) {
  return Reals(base.where, {base, exponent}).exactly<math::PowFOp>();
}
Value atan2(const Operand& y, const Operand& x) {
  return Reals(y.where, {y, x}).exactly<math::Atan2Op>();
}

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
