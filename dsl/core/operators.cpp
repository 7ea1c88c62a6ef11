#include <cmath>

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/elementwise.h"

namespace kiln {

using namespace detail;

namespace {

/// Stands for an operation that a kind of type does not have.
struct None {};

void note_line(const Operand& a, const Operand& b) {
  if (!Trace::active()) return;
  Trace::at(b.where);
  Trace::at(a.where);
}

/// C++'s own answer, if both operands are literals. Integers wrap.
template <class Function>
std::optional<Value> on_literals(const Value& a, const Value& b, Function function) {
  const std::optional<Literal> x = Trace::literal(a), y = Trace::literal(b);
  if (!x || !y) return std::nullopt;
  if (x->kind != f64 && y->kind != f64) {
    const auto result =
        function(static_cast<__int128>(x->integer), static_cast<__int128>(y->integer));
    if constexpr (std::same_as<decltype(result), const bool>)
      return Value(result);
    else
      return Value(static_cast<int64_t>(result));
  }
  if constexpr (std::invocable<Function, double, double>) return Value(function(x->real, y->real));
  return std::nullopt;
}

template <class Op>
mlir::Value apply(Trace& trace, mlir::Value a, mlir::Value b, DType type) {
  if constexpr (llvm::is_one_of<Op, arith::AddFOp, arith::SubFOp, arith::MulFOp>::value) {
    return trace.compute<Op>(a, b, arith::FastMathFlags::contract);
  } else if constexpr (llvm::is_one_of<Op, arith::AddIOp, arith::SubIOp, arith::MulIOp>::value) {
    // The host does such arithmetic in 64 bits, so that products of extents are exact there.
    const bool exact = (type == i32 || type == i64) && trace.is_host(a) && trace.is_host(b);
    return trace.compute<Op>(
        a, b, exact ? arith::IntegerOverflowFlags::nsw : arith::IntegerOverflowFlags::none);
  } else {
    return trace.compute<Op>(a, b);
  }
}

template <class Float, class Signed, class Unsigned = Signed>
Value binary(const char* name, const Value& a, const Value& b, DType type) {
  Trace& trace = tracing();
  const DType working = working_type(type);
  const auto x = unified(
      {cast(a, Trace::literal(a) ? working : type), cast(b, Trace::literal(b) ? working : type)},
      working, name);
  if (is_signed(type)) return trace.wrap(apply<Signed>(trace, x[0], x[1], type), type);
  if (!is_float(type)) return trace.wrap(apply<Unsigned>(trace, x[0], x[1], type), type);
  if constexpr (!std::same_as<Float, None>)
    return cast(trace.wrap(apply<Float>(trace, x[0], x[1], type), working),
                type == tf32 ? f32 : type);
  reject("{} needs integers, not {} and {}", name, to_string(a), to_string(b));
}

/// Bools count as i32.
DType number_type(const Value& a, const Value& b) {
  const DType type = common_type({a, b});
  return type == boolean ? i32 : type;
}

template <class Float, class Signed, class Unsigned = Signed, class Function>
Value arithmetic(const char* name, const Operand& a, const Operand& b, Function function) {
  note_line(a, b);
  if (const std::optional<Value> known = on_literals(a, b, function)) return *known;
  return binary<Float, Signed, Unsigned>(name, a, b, number_type(a, b));
}

template <class Op, class Function>
Value bitwise(const char* name, const Operand& a, const Operand& b, Function function) {
  note_line(a, b);
  const DType type = common_type({a, b});
  if (const std::optional<Value> known = on_literals(a, b, function))
    return type == boolean ? Value(constant_of(*known) != 0) : *known;
  return binary<None, Op>(name, a, b, type);
}

void refuse_zero_divisor(const Operand& a, const Operand& b) {
  if (!is_float(a.dtype()) && constant_of(b) == 0) refuse_at(b.where, "integer division by zero");
}

// LLVM leaves a division by zero and a shift by too much undefined. The launch plan gives NumPy's
// answers for them, and so must the device.

bool is_on_host(const Value& x) {
  return Trace::literal(x) || tracing().is_host(tracing().peek(x));
}

bool may_divide_by_zero(const Value& a, const Value& b) {
  if (is_float(common_type({a, b})) || constant_of(b)) return false;
  const bool host_divides = is_on_host(a) && is_on_host(b) && is_signed(number_type(a, b));
  return !host_divides && ir::facts_of(tracing().peek(b)).low <= 0;
}

Operand one_for_zero(const Operand& b) { return {where(b == 0, 1, b), b.where}; }

/// The result has the left operand's type, as in C++.
template <class Signed, class Unsigned, class Function>
Value shift(const char* name, const Operand& a, const Operand& b, Function function) {
  note_line(a, b);
  const bool literal = Trace::literal(a).has_value();
  const DType type = literal ? number_type(a, b) : number_type(a, a);
  const int bits = literal && Trace::literal(b) ? 64 : 8 * size_of(type);
  if (const int64_t count = constant_of(b).value_or(0); count < 0 || count >= bits)
    refuse_at(b.where, "a shift of {} bits by {}", bits, count);
  if (const std::optional<Value> known = on_literals(a, b, function)) return *known;
  if (is_float(b.dtype())) return binary<None, Signed, Unsigned>(name, a, b, b.dtype());
  // A count that is out of range must not come into range by losing its high bits.
  const bool narrows = !constant_of(b) && size_of(b.dtype()) > size_of(type);
  const Value count = narrows ? clamp(b, is_signed(b.dtype()) ? -1 : 0, bits) : Value(b);
  if (constant_of(b) || is_float(type) || (is_on_host(a) && is_on_host(b) && is_signed(type)))
    return binary<None, Signed, Unsigned>(name, a, count, type);
  const Value distance = cast(count, unsigned_of_size(size_of(type)));
  if (std::same_as<Signed, arith::ShRSIOp> && is_signed(type))
    return binary<None, Signed>(name, a, minimum(distance, bits - 1), type);
  // LLVM 22 turns the plain form into PTX's shift, which reads only 32 bits of a 64-bit count.
  const Value within = bits == 64 ? minimum(distance, bits - 1) : count;
  return where(distance < bits, binary<None, Signed, Unsigned>(name, a, within, type), 0);
}

bool overflows(double number, DType type) {
  uint64_t element = 0;
  encode(type, number, &element);
  return !std::isfinite(decode(type, &element));
}

template <class Function>
Value compare(const char* name, const Operand& a, const Operand& b, Function function,
              arith::CmpFPredicate real, arith::CmpIPredicate with_sign,
              arith::CmpIPredicate without) {
  note_line(a, b);
  if (const std::optional<Value> known = on_literals(a, b, function)) return *known;
  Trace& trace = tracing();
  const DType type = number_type(a, b);
  // A number that is too large for a narrow float keeps its size, as it does in arithmetic.
  const auto operand = [&](const Value& v) {
    const std::optional<Literal> number = Trace::literal(v);
    return cast(v, number && overflows(number->real, type) ? working_type(type) : type);
  };
  const auto x = unified({operand(a), operand(b)}, working_type(type), name);
  return trace.wrap(is_float(type) ? trace.compute<arith::CmpFOp>(real, x[0], x[1])
                                   : trace.compute<arith::CmpIOp>(
                                         is_signed(type) ? with_sign : without, x[0], x[1]),
                    boolean);
}

Operand truth(const Operand& x) {
  const std::optional<Literal> number = Trace::literal(x);
  return {number ? Value(number->real != 0) : cast(x, boolean), x.where};
}

using F = arith::CmpFPredicate;
using I = arith::CmpIPredicate;

}  // namespace

Value operator+(const Operand& a, const Operand& b) {
  return arithmetic<arith::AddFOp, arith::AddIOp>("+", a, b, std::plus());
}
Value operator-(const Operand& a, const Operand& b) {
  return arithmetic<arith::SubFOp, arith::SubIOp>("-", a, b, std::minus());
}
Value operator*(const Operand& a, const Operand& b) {
  return arithmetic<arith::MulFOp, arith::MulIOp>("*", a, b, std::multiplies());
}

Value operator/(const Operand& a, const Operand& b) {
  refuse_zero_divisor(a, b);
  const auto divided_by = [&](const Operand& divisor) {
    return arithmetic<arith::DivFOp, arith::DivSIOp, arith::DivUIOp>("/", a, divisor,
                                                                     std::divides());
  };
  return may_divide_by_zero(a, b) ? where(b == 0, 0, divided_by(one_for_zero(b))) : divided_by(b);
}

Value operator%(const Operand& a, const Operand& b) {
  note_line(a, b);
  refuse_zero_divisor(a, b);
  const DType type = common_type({a, b}), working = working_type(type);
  if (!is_float(type))
    return arithmetic<None, arith::RemSIOp, arith::RemUIOp>(
        "%", a, may_divide_by_zero(a, b) ? one_for_zero(b) : b, std::modulus());
  return cast(elementwise<arith::RemFOp>(working, {cast(a, working), cast(b, working)}), type);
}

Value operator&(const Operand& a, const Operand& b) {
  return bitwise<arith::AndIOp>("&", a, b, std::bit_and());
}
Value operator|(const Operand& a, const Operand& b) {
  return bitwise<arith::OrIOp>("|", a, b, std::bit_or());
}
Value operator^(const Operand& a, const Operand& b) {
  return bitwise<arith::XOrIOp>("^", a, b, std::bit_xor());
}

Value operator<<(const Operand& a, const Operand& b) {
  return shift<arith::ShLIOp, arith::ShLIOp>(
      "<<", a, b, [](auto x, auto n) -> decltype(x << n) { return x << n; });
}
Value operator>>(const Operand& a, const Operand& b) {
  return shift<arith::ShRSIOp, arith::ShRUIOp>(
      ">>", a, b, [](auto x, auto n) -> decltype(x >> n) { return x >> n; });
}

Value operator&&(const Operand& a, const Operand& b) { return truth(a) & truth(b); }
Value operator||(const Operand& a, const Operand& b) { return truth(a) | truth(b); }

Value operator==(const Operand& a, const Operand& b) {
  return compare("==", a, b, std::equal_to(), F::OEQ, I::eq, I::eq);
}
Value operator!=(const Operand& a, const Operand& b) {
  return compare("!=", a, b, std::not_equal_to(), F::UNE, I::ne, I::ne);
}
Value operator<(const Operand& a, const Operand& b) {
  return compare("<", a, b, std::less(), F::OLT, I::slt, I::ult);
}
Value operator<=(const Operand& a, const Operand& b) {
  return compare("<=", a, b, std::less_equal(), F::OLE, I::sle, I::ule);
}
Value operator>(const Operand& a, const Operand& b) {
  return compare(">", a, b, std::greater(), F::OGT, I::sgt, I::ugt);
}
Value operator>=(const Operand& a, const Operand& b) {
  return compare(">=", a, b, std::greater_equal(), F::OGE, I::sge, I::uge);
}

Value operator-(const Operand& x) {
  if (!is_float(x.dtype())) return Operand(0, x.where) - x;
  if (const std::optional<Literal> number = Trace::literal(x)) return -number->real;
  Trace& trace = Trace::at(x.where);
  const DType working = working_type(x.dtype());
  return cast(trace.wrap(trace.compute<arith::NegFOp>(trace.get(cast(x, working))), working),
              x.dtype());
}

Value operator~(const Operand& x) {
  if (x.dtype() == boolean) return !x;
  return x ^
         (Trace::literal(x) || is_float(x.dtype()) ? Value(-1) : cast(cast(-1, i64), x.dtype()));
}

Value operator!(const Operand& x) { return truth(x) ^ true; }

Value minimum(const Operand& a, const Operand& b, Nan nan) {
  if (common_type({a, b}) == boolean) return a & b;
  const auto least = [=](auto x, auto y) {
    return y < x || (nan == Nan::skip ? x != x : y != y) ? y : x;
  };  // NOLINT(misc-redundant-expression)
  return nan == Nan::skip
             ? arithmetic<arith::MinNumFOp, arith::MinSIOp, arith::MinUIOp>("minimum", a, b, least)
             : arithmetic<arith::MinimumFOp, arith::MinSIOp, arith::MinUIOp>("minimum", a, b,
                                                                             least);
}

Value maximum(const Operand& a, const Operand& b, Nan nan) {
  if (common_type({a, b}) == boolean) return a | b;
  const auto most = [=](auto x, auto y) {
    return y > x || (nan == Nan::skip ? x != x : y != y) ? y : x;
  };  // NOLINT(misc-redundant-expression)
  return nan == Nan::skip
             ? arithmetic<arith::MaxNumFOp, arith::MaxSIOp, arith::MaxUIOp>("maximum", a, b, most)
             : arithmetic<arith::MaximumFOp, arith::MaxSIOp, arith::MaxUIOp>("maximum", a, b, most);
}

Value where(const Operand& condition, const Operand& a, const Operand& b) {
  if (Trace::literal(condition) && Trace::literal(a) && Trace::literal(b) &&
      is_float(a.dtype()) == is_float(b.dtype()))
    return constant_of(truth(condition)) == 1 ? a : b;
  Trace& trace = Trace::at(condition.where);
  const DType type = common_type({a, b});
  const Shape shape = common_shape({condition, a, b}, "where");
  const auto full = [&](const Value& v, DType to) {
    return trace.get(broadcast_to(cast(v, to), shape));
  };
  const mlir::Value test = full(condition, boolean), yes = full(a, type), no = full(b, type);
  return trace.wrap(trace.compute<arith::SelectOp>(test, yes, no), type);
}

}  // namespace kiln
