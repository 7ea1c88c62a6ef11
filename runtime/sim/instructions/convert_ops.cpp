// cvt.
#include <cmath>

#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

enum Flag : uint8_t { integral = 1, relu = 2, finite = 4 };

Word largest(Type type) { return low_bits(bits_of(type) - is_signed(type)); }
Word smallest(Type type) { return is_signed(type) ? ~largest(type) : 0; }

Word saturate_integer(Type type, Type source, Word bits) {
  const Word value = extend(source, bits);
  if (is_signed(source) && static_cast<int64_t>(value) < 0)
    return std::max<int64_t>(value, smallest(type));
  return std::min(value, largest(type));
}

double round_to_integer(double value, Round round) {
  switch (round) {
    case Round::zero: return std::trunc(value);
    case Round::down: return std::floor(value);
    case Round::up: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

/// Rounds to 53 bits: as `round` says for f64, or so that a later rounding is right.
double integer_to_double(Type source, Word bits, Round round, bool is_final) {
  const Word value = extend(source, bits);
  const bool negative = is_signed(source) && static_cast<int64_t>(value) < 0;
  const Word magnitude = negative ? 0 - value : value;
  const int dropped = std::max(static_cast<int>(std::bit_width(magnitude)) - 53, 0);
  double result = static_cast<double>(magnitude);
  if ((magnitude & low_bits(dropped)) != 0 && !(is_final && round == Round::nearest)) {
    const Word kept = magnitude >> dropped;
    const bool up = round == (negative ? Round::down : Round::up);
    result = std::ldexp(static_cast<double>(is_final ? kept + up : kept | 1), dropped);
  }
  return negative ? -result : result;
}

Word convert_scalar(const Instruction& in, Type type, Type source, Word bits) {
  if (!is_float(source) && !is_float(type)) return saturate_integer(type, source, bits);
  double value = is_float(source) ? to_double(source, bits, in.flush && source == Type::f32)
                                  : integer_to_double(source, bits, in.round, type == Type::f64);
  if (in.flags & integral) value = round_to_integer(value, in.round);
  if (!is_float(type)) {
    if (std::isnan(value))
      return source == Type::f64 || bits_of(type) == 64
                 ? extend(type, Word{1} << (bits_of(type) - 1))
                 : 0;
    if (value >= static_cast<double>(largest(type))) return largest(type);
    if (value > 0) return static_cast<Word>(value);
    return static_cast<int64_t>(std::max<double>(value, static_cast<int64_t>(smallest(type))));
  }
  if (in.saturate) value = value > 0 ? std::min(value, 1.0) : 0;
  if ((in.flags & relu) && value <= 0) value = 0;
  return from_double(type, value,
                     {in.round, in.flush && type == Type::f32, (in.flags & finite) != 0});
}

Word convert(const Arguments& x) {
  const Type type = element_of(x.in.type), source = element_of(x.in.source_type);
  if (!is_pair(x.in.type)) return convert_scalar(x.in, type, source, x.a);
  const Word low = x.in.inputs == 2 ? x.b : x.a;
  const Word high = x.in.inputs == 2 ? x.a : x.a >> bits_of(source);
  return convert_scalar(x.in, type, source, low) | convert_scalar(x.in, type, source, high)
                                                       << bits_of(type);
}

// `target` is the width of each part.
Word pack_saturated(const Arguments& x) {
  const int bits = x.in.target;
  const int64_t most = low_bits(bits - is_signed(x.in.type));
  const auto part = [&](Word value) {
    return std::clamp(sign_extend(value, 32), is_signed(x.in.type) ? ~most : 0, most) &
           low_bits(bits);
  };
  return part(x.b) | part(x.a) << bits | x.c << (2 * bits);
}

Word to_bfloat(Word bits) {
  const uint32_t single = bits;
  return (single & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : (single + 0x7FFF + (single >> 16 & 1)) >> 16;
}

/// The forms that kernels spend their time in.
Handler fast_handler(const Instruction& in) {
  if (in.saturate || in.flush || in.flags != 0 || in.round != Round::nearest) return nullptr;
  if (!is_float(in.type) && !is_float(in.source_type))
    return lanewise([](Arguments x) { return extend(x.in.type, extend(x.in.source_type, x.a)); });
  if (in.type == Type::f32 && in.source_type == Type::bf16)
    return lanewise([](Arguments x) { return x.a << 16; });
  if (in.type == Type::f32 && in.source_type == Type::f16)
    return lanewise([](Arguments x) { return from_float(half_to_float(x.a)); });
  if (in.type == Type::bf16 && in.source_type == Type::f32)
    return lanewise([](Arguments x) { return to_bfloat(x.a); });
  if (in.type == Type::bf16x2 && in.source_type == Type::f32)
    return lanewise([](Arguments x) { return to_bfloat(x.a) << 16 | to_bfloat(x.b); });
  return nullptr;
}

}  // namespace

bool decode_convert(Decoder& d) {
  if (d.opcode != "cvt") return false;
  Instruction& in = d.in;
  in.saturate = d.take("sat");
  if (d.take("pack")) {
    const int two_bits = d.take_one_of({"u2", "s2"});
    in.type = two_bits >= 0
                  ? (two_bits == 0 ? Type::u4 : Type::s4)
                  : d.type({Type::u4, Type::s4, Type::u8, Type::s8, Type::u16, Type::s16});
    in.target = two_bits >= 0 ? 2 : bits_of(in.type);
    d.type({Type::s32});
    d.take("b32");
    d.simple(bits_of(in.type) == 16 ? 2 : 3);
    d.emit(each_lane<pack_saturated>);
    return true;
  }
  if (const int round = d.take_one_of({"rni", "rzi", "rmi", "rpi"}); round >= 0) {
    in.round = static_cast<Round>(round);
    in.flags = integral;
  } else {
    d.take_rounding();
  }
  in.flush = d.take("ftz");
  in.flags |= (d.take("relu") ? relu : 0) | (d.take("satfinite") ? finite : 0);
  in.type = d.type();
  in.source_type = d.type();
  for (const Type type : {in.type, in.source_type}) {
    if (type < Type::u8 || type == Type::s4 || (is_pair(type) && !is_float(type)) ||
        type == Type::f32x2 || (type >= Type::e2m1 && type < Type::f16))
      d.refuse("cannot convert that type");
    if (type == Type::e4m3x2 || type == Type::e5m2x2) d.require_sm(89);
    if (type >= Type::e2m1x2 && type <= Type::ue8m0x2) d.require_specific({100, 103, 120});
  }
  if (in.type == Type::tf32 && in.round != Round::away) d.require_sm(90);
  if ((in.type == Type::bf16 && in.source_type != Type::f32) ||
      (in.source_type == Type::bf16 && in.type != Type::f32))
    d.require_sm(90);
  const bool packs = is_pair(in.type) && !is_pair(in.source_type);
  d.expect_operands(packs ? 3 : 2);
  d.output(d[0]);
  for (size_t i = 1; i < d.size(); ++i) d.input(d[i], in.source_type);
  in.op = Op::convert;
  const Handler fast = fast_handler(in);
  d.emit(fast != nullptr ? fast : each_lane<convert>);
  return true;
}

}  // namespace kiln::sim
