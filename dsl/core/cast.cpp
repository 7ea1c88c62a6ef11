#include <cmath>

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/reduce.h"
#include "dsl/core/shape.h"
#include "dsl/trace/elementwise.h"

namespace kiln {

using namespace detail;

namespace {

template <class Op>
Value convert(const Value& x, DType type) {
  Trace& trace = tracing();
  return trace.wrap(trace.compute<Op>(trace.type_of(type, x.shape()), trace.get(x)), type);
}

Value renamed(const Value& x, DType type) { return tracing().wrap(tracing().get(x), type); }

bool is_directed(Rounding rounding) {
  return rounding >= Rounding::zero && rounding <= Rounding::up;
}

/// To a float, from an integer or a wider float.
Value rounded_to(const Value& x, DType type, Rounding rounding) {
  return is_float(x.dtype())    ? elementwise<arith::TruncFOp>(type, {x}, rounding)
         : is_signed(x.dtype()) ? elementwise<arith::SIToFPOp>(type, {x}, rounding)
                                : elementwise<arith::UIToFPOp>(type, {x}, rounding);
}

Value constant_from(const Literal& number, DType type) {
  Trace& trace = tracing();
  const mlir::Type element = trace.type_of(type);
  uint64_t bits = type == boolean ? uint64_t{number.real != 0} : number.integer;
  if (is_float(type)) {
    bits = 0;
    encode(type, number.real, &bits);
  } else if (is_integer(type) && number.kind == f64) {
    llvm::APSInt whole(8 * size_of(type), is_unsigned(type));
    bool exact = false;
    llvm::APFloat(number.real).convertToInteger(whole, llvm::APFloat::rmTowardZero, &exact);
    bits = whole.getZExtValue();
  }
  const llvm::APInt pattern(element.getIntOrFloatBitWidth(), bits, false, true);
  if (auto real = llvm::dyn_cast<mlir::FloatType>(element))
    return trace.wrap(trace.constant(mlir::FloatAttr::get(
                          real, llvm::APFloat(real.getFloatSemantics(), pattern))),
                      type);
  return trace.wrap(trace.constant(mlir::IntegerAttr::get(element, pattern)), type);
}

Value between_integers(const Value& x, DType type) {
  const DType from = x.dtype();
  if (from != boolean && size_of(from) == size_of(type)) return renamed(x, type);
  if (size_of(from) > size_of(type)) return convert<arith::TruncIOp>(x, type);
  return is_signed(from) ? convert<arith::ExtSIOp>(x, type) : convert<arith::ExtUIOp>(x, type);
}

/// From a narrower float, which is exact.
Value to_f32(const Value& x) {
  if (x.dtype() == tf32) return renamed(x, f32);
  if (!is_fp8(x.dtype())) return convert<arith::ExtFOp>(x, f32);
  return cast(cast(x, f16), f32);
}

Value to_fp8(const Value& x, DType type, bool saturates) {
  require_feature(&Target::fp8, "fp8");
  const Value result = elementwise<arith::TruncFOp>(type, {x});
  Trace& trace = tracing();
  if (saturates)
    trace.peek(result).getDefiningOp()->setAttr(ir::saturate_attribute,
                                                trace.builder.getUnitAttr());
  return result;
}

Value from_f32(const Value& x, DType type, Rounding rounding) {
  if (type == f64) return convert<arith::ExtFOp>(x, f64);
  if (is_directed(rounding) && (is_fp8(type) || type == tf32))
    reject("cast: {} can only be rounded to the nearest", name_of(type));
  if (type == tf32) return elementwise<ir::Tf32Op>(tf32, {x});
  if (is_fp8(type)) return to_fp8(x, type, false);
  return is_directed(rounding) ? rounded_to(x, type, rounding) : convert<arith::TruncFOp>(x, type);
}

/// The greatest finite value of a floating type.
double largest_of(DType type) {
  switch (type) {
    case e4m3: return 448;
    case e5m2: return 57344;
    case f16: return 65504;
    case bf16: return 0x1.fep127;
    case tf32: return 0x1.ffcp127;
    case f32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
  }
}

Value saturated_integer(const Value& x, DType type) {
  const DType from = x.dtype();
  const auto value_bits = [](DType of) { return 8 * size_of(of) - (is_signed(of) ? 1 : 0); };
  Value inside = x;
  if (is_signed(from) && (is_unsigned(type) || size_of(type) < size_of(from)))
    inside = maximum(inside, cast(lowest(type), from));
  if (value_bits(type) < value_bits(from)) inside = minimum(inside, cast(highest(type), from));
  return cast(inside, type);
}

Value float_to_integer(const Value& x, DType type, Rounding rounding) {
  if (rounding == Rounding::standard || rounding == Rounding::approximate)
    rounding = Rounding::zero;
  const Value whole = is_signed(type) ? elementwise<arith::FPToSIOp>(type, {x}, rounding)
                                      : elementwise<arith::FPToUIOp>(type, {x}, rounding);
  // With 64 bits on either side, the hardware turns NaN into the sign bit.
  return size_of(type) == 8 || x.dtype() == f64 ? where(isnan(x), 0, whole) : whole;
}

/// The f32 that rounds to any narrower float as `x` itself does: `x`, or its odd neighbour.
Value rounded_to_odd(const Value& x) {
  const Value cut = rounded_to(x, f32, Rounding::zero);
  return bitcast(bitcast(cut, u32) | cast(cast(cut, x.dtype()) != x, u32), f32);
}

/// The last axis as `count` interleaved tiles.
Values deinterleaved(const Value& x, int64_t count) {
  Shape shape = x.shape();
  shape.back() /= count;
  shape.push_back(count);
  Values parts;
  for (const Value& part : split(reshape(x, shape), -1, count)) parts.push_back(squeeze(part, -1));
  return parts;
}

}  // namespace

Value cast(const Operand& x, DType type, Rounding rounding) {
  Trace& trace = Trace::at(x.where);
  if (const std::optional<Literal> number = Trace::literal(x))
    return rounding == Rounding::standard || number->kind != f64
               ? constant_from(*number, type)
               : cast(constant_from(*number, f64), type, rounding);
  if (!mlir::getElementTypeOrSelf(trace.peek(x)).isIntOrFloat())
    reject("a pending copy is not a number; it can only be waited for");
  const DType from = x.dtype();
  if (from == type) return x;
  if (type == boolean) return x != 0;
  if (!is_float(from)) {
    if (!is_float(type)) return between_integers(x, type);
    if (size_of(from) < 4) return cast(cast(cast(x, i32), working_type(type)), type, rounding);
    const DType working = working_type(type);
    if (working != type && !is_directed(rounding)) return cast(rounded_to_odd(x), type);
    return cast(is_directed(rounding) ? rounded_to(x, working, rounding)
                : is_signed(from)     ? convert<arith::SIToFPOp>(x, working)
                                      : convert<arith::UIToFPOp>(x, working),
                type, rounding);
  }
  if (is_fp8(from)) require_feature(&Target::fp8, "fp8");
  if (is_fp8(from) && type == f16) return elementwise<arith::ExtFOp>(f16, {x});
  if (working_type(from) != from) return cast(to_f32(x), type, rounding);
  if (!is_float(type)) return float_to_integer(x, type, rounding);
  if (from == f32) return from_f32(x, type, rounding);
  if (type != f32 && !is_directed(rounding)) return cast(rounded_to_odd(x), type);
  return cast(
      is_directed(rounding) ? rounded_to(x, f32, rounding) : convert<arith::TruncFOp>(x, f32), type,
      rounding);
}

Value cast(const Operand& x, DType type, Saturate) {
  Trace::at(x.where);
  const DType from = x.dtype();
  if (is_integer(type) && is_integer(from)) return saturated_integer(cast(x, from), type);
  if (!is_float(type)) return cast(x, type);
  const double largest = largest_of(type);
  if (Trace::literal(x)) return cast(clamp(x, -largest, largest), type);
  if (working_type(type) == type) return clamp(cast(x, type), -largest, largest);
  const bool fits_f32 = is_float(from) ? from != f64 : size_of(from) < 4;
  const Value wide = fits_f32 ? cast(x, f32) : rounded_to_odd(x);
  return is_fp8(type) ? to_fp8(wide, type, true) : cast(clamp(wide, -largest, largest), type);
}

Value bitcast(const Operand& value, DType type) {
  Trace& trace = Trace::at(value.where);
  const Value x = cast(value, value.dtype());
  const int from = size_of(x.dtype()), to = size_of(type);
  if (x.dtype() == boolean || type == boolean)
    reject("bitcast: bools have no bits to keep; use cast");
  if (from == to)
    return trace.type_of(type) == trace.type_of(x.dtype()) ? renamed(x, type)
                                                           : convert<arith::BitcastOp>(x, type);

  const Value bits = bitcast(x, unsigned_of_size(from));
  Shape shape = x.shape();
  if (shape.empty()) shape.push_back(1);
  if (shape.back() * from % to != 0)
    reject("bitcast: the last axis of {} is not a whole number of {}", to_string(x), name_of(type));
  shape.back() = shape.back() * from / to;
  if (from > to) {
    const Value shifts = arange(from / to) * (8 * to);
    return bitcast(reshape(cast(expand_dims(bits, -1) >> shifts, unsigned_of_size(to)), shape),
                   type);
  }
  Value whole = 0;
  for (auto [index, part] : llvm::enumerate(deinterleaved(bits, to / from)))
    whole = whole | cast(part, unsigned_of_size(to)) << static_cast<int>(index) * 8 * from;
  return bitcast(whole, type);
}

}  // namespace kiln
