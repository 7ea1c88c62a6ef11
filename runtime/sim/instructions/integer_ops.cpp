// Moves, and integer and bitwise arithmetic.
#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

using Wide = unsigned __int128;

enum Half : uint8_t { low_half, high_half, both_halves };
enum Carry : uint8_t { carry_in = 1, carry_out = 2, subtracts = 4, multiplies = 8 };

int64_t signed_value(const Arguments& x, Word value) {
  return sign_extend(value, bits_of(x.in.type));
}

bool less(Type type, Word a, Word b) {
  const int unused = 64 - bits_of(type);
  const Word bias = Word{is_signed(type)} << 63;
  return ((a << unused) ^ bias) < ((b << unused) ^ bias);
}

Word saturate_s32(int64_t value) { return std::clamp<int64_t>(value, INT32_MIN, INT32_MAX); }

Word high_product(Type type, Word a, Word b) {
  const auto widen = [&](Word value) -> Wide {
    return is_signed(type) ? Wide(sign_extend(value, bits_of(type))) : Wide(extend(type, value));
  };
  return widen(a) * widen(b) >> bits_of(type);
}

Word multiply_high(const Arguments& x) {
  const Word high = high_product(x.in.type, x.a, x.b);
  if (x.in.saturate) return saturate_s32(sign_extend(high, 32) + sign_extend(x.c, 32));
  return high + (x.in.inputs == 3 ? x.c : 0);
}

Word multiply_24(const Arguments& x) {
  const auto narrow = [&](Word v) -> Word {
    return is_signed(x.in.type) ? sign_extend(v, 24) : v & low_bits(24);
  };
  return (narrow(x.a) * narrow(x.b) >> (x.in.mode == high_half ? 16 : 0)) +
         (x.in.inputs == 3 ? x.c : 0);
}

// The ISA leaves division by zero open; Hopper gives all ones.
Word divide(const Arguments& x) {
  const Word a = extend(x.in.type, x.a), b = extend(x.in.type, x.b);
  const bool remainder = x.in.mode != 0;
  if (b == 0) return ~Word{0};
  if (!is_signed(x.in.type)) return remainder ? a % b : a / b;
  if (b == ~Word{0}) return remainder ? 0 : 0 - a;
  return remainder ? signed_value(x, a) % signed_value(x, b)
                   : signed_value(x, a) / signed_value(x, b);
}

Word pair_arithmetic(const Arguments& x) {
  Word result = 0;
  for (const int shift : {0, 16}) {
    const Word a = x.a >> shift, b = x.b >> shift;
    Word value = x.in.mode == 0                                          ? a + b
                 : less(element_of(x.in.type), a, b) == (x.in.mode == 1) ? a
                                                                         : b;
    if (x.in.saturate && (value & 0x8000)) value = 0;
    result |= (value & 0xFFFF) << shift;
  }
  return result;
}

Word find_top_bit(const Arguments& x) {
  Word value = extend(x.in.type, x.a);
  if (is_signed(x.in.type) && signed_value(x, value) < 0) value = ~value;
  if (value == 0) return UINT32_MAX;
  const int position = std::bit_width(value) - 1;
  return x.in.mode != 0 ? bits_of(x.in.type) - 1 - position : position;
}

Word reverse_bits(const Arguments& x) {
  Word result = 0;
  for (int bit = 0; bit < bits_of(x.in.type); ++bit) result = result << 1 | (x.a >> bit & 1);
  return result;
}

Word find_nth_bit(const Arguments& x) {
  const int base = x.b & 31;
  const int64_t offset = sign_extend(x.c, 32);
  if (offset == 0) return x.a >> base & 1 ? base : UINT32_MAX;
  int64_t count = std::abs(offset);
  for (int bit = base; bit >= 0 && bit < 32; bit += offset > 0 ? 1 : -1)
    if ((x.a >> bit & 1) && --count == 0) return bit;
  return UINT32_MAX;
}

/// A field's position or length. The ISA takes its low byte, but Hopper does so only for 32 bits.
int field_operand(const Arguments& x, Word value) {
  return bits_of(x.in.type) == 32 ? value & 0xFF : std::min<Word>(value & low_bits(32), 0xFF);
}

Word extract_field(const Arguments& x) {
  const int position = field_operand(x, x.b), length = field_operand(x, x.c);
  if (length == 0) return 0;
  const Word field = shift_right(x.in.type, x.a, position);
  return is_signed(x.in.type) ? sign_extend(field, std::min(length, 64)) : field & low_bits(length);
}

Word insert_field(const Arguments& x) {
  const int position = field_operand(x, x.c);
  const Word mask = shift_left(low_bits(field_operand(x, x.d)), position);
  return (x.b & ~mask) | (shift_left(x.a, position) & mask);
}

/// A 32-bit count, wrapped or clamped as `.wrap` and `.clamp` say.
int count_operand(const Instruction& in, Word value) {
  return in.saturate ? std::min<Word>(value & low_bits(32), 32) : value & 31;
}

Word funnel_shift(const Arguments& x) {
  const Word both = x.b << 32 | (x.a & low_bits(32));
  const int amount = count_operand(x.in, x.c);
  return x.in.mode == 0 ? both << amount >> 32 : both >> amount;
}

Word look_up_bits(const Arguments& x) {
  Word result = 0;
  for (const int row : each(x.d & 0xFF))
    result |= (row & 4 ? x.a : ~x.a) & (row & 2 ? x.b : ~x.b) & (row & 1 ? x.c : ~x.c);
  return result;
}

Word extend_field(const Arguments& x) {
  const int bits = count_operand(x.in, x.b);
  if (bits == 0) return 0;
  return is_signed(x.in.type) ? sign_extend(x.a, bits) : x.a & low_bits(bits);
}

Word dot_product(const Arguments& x) {
  const auto part = [](Type type, Word value, int bits, int index) -> Word {
    value >>= bits * index;
    return is_signed(type) ? sign_extend(value, bits) : value & low_bits(bits);
  };
  Word sum = x.c;
  for (int i = 0; i < x.in.count; ++i)
    sum += part(x.in.type, x.a, 32 / x.in.count, i) *
           part(x.in.source_type, x.b, 8, i + 2 * x.in.mode);
  return sum;
}

// Operands: the result, the carry, then the inputs.
Step add_with_carry(Warp& warp, const Instruction& in, Lanes lanes) {
  const int bits = bits_of(in.type);
  for (const int lane : each(lanes)) {
    Word a = warp.row(in, 2)[lane], b = warp.row(in, 3)[lane];
    if (in.flags & multiplies) {
      a = in.mode == high_half ? high_product(in.type, a, b) : a * b;
      b = warp.row(in, 4)[lane];
    }
    const Wide left = a & low_bits(bits);
    const Wide right =
        Wide{b & low_bits(bits)} + (in.flags & carry_in ? warp.row(in, 1)[lane] & 1 : 0);
    const Wide result = in.flags & subtracts ? left - right : left + right;
    warp.row(in, 0)[lane] = result;
    if (in.flags & carry_out) warp.row(in, 1)[lane] = result >> bits & 1;
  }
  return Step::next;
}

Step pack(Warp& warp, const Instruction& in, Lanes lanes) {
  const int bits = bits_of(in.type) / in.inputs;
  std::array<Word, warp_size> results{};
  for (int i = 0; i < in.inputs; ++i) {
    const Word* part = warp.row(in, 1 + i);
    for (int lane = 0; lane < warp_size; ++lane)
      results[lane] |= (part[lane] & low_bits(bits)) << (i * bits);
  }
  Word* out = warp.row(in, 0);
  for (const int lane : each(lanes)) out[lane] = results[lane];
  return Step::next;
}

Step unpack(Warp& warp, const Instruction& in, Lanes lanes) {
  const int bits = bits_of(in.type) / in.outputs;
  std::array<Word, warp_size> whole;
  std::copy_n(warp.row(in, in.outputs), warp_size, whole.begin());
  for (int i = 0; i < in.outputs; ++i) {
    Word* out = warp.row(in, i);
    for (const int lane : each(lanes)) out[lane] = whole[lane] >> (i * bits) & low_bits(bits);
  }
  return Step::next;
}

/// Moves one register's worth: `to` and `from` are its parts, or it whole.
void emit_move(Decoder& d, std::span<const Term> to, uint32_t to_row, std::span<const Term> from,
               uint32_t from_row) {
  const size_t parts = std::max({to.size(), from.size(), size_t{1}});
  if ((to.size() > 1 && from.size() > 1) || !std::has_single_bit(parts) ||
      (parts > 1 && bytes_of(d.in.type) < static_cast<int>(parts)))
    d.refuse("cannot move between these operands");
  for (const Term& term : to) d.output(term);
  if (to.empty()) d.output_row(to_row);
  for (const Term& term : from) d.input(term, from.size() > 1 ? Type::b32 : d.in.type);
  if (from.empty()) d.input_row(from_row);
  d.in.op = to.size() > 1 ? Op::unpack : from.size() > 1 ? Op::pack : Op::move;
  d.emit(to.size() > 1 ? unpack : from.size() > 1 ? pack : move_register);
}

/// Goes through spare registers, since the two vectors may share some in another order.
void emit_vector_move(Decoder& d, size_t count) {
  const std::span<const Term> to = Decoder::elements(d[0]), from = Decoder::elements(d[1]);
  if (to.size() != count || from.size() != count) d.refuse("cannot move between these operands");
  d.in.op = Op::move;
  std::vector<uint32_t> spare;
  for (const Term& term : from) {
    d.output_row(spare.emplace_back(d.new_row()));
    d.input(term, d.in.type);
    d.emit(move_register);
  }
  for (size_t i = 0; i < count; ++i) {
    d.output(to[i]);
    d.input_row(spare[i]);
    d.emit(move_register);
  }
}

void decode_mov(Decoder& d) {
  d.in.type = d.type();
  d.expect_operands(2);
  if (const int vector = d.take_one_of({"v2", "v4"}); vector >= 0)
    return emit_vector_move(d, size_t{2} << vector);
  const std::span<const Term> to = Decoder::elements(d[0]), from = Decoder::elements(d[1]);
  if (to.empty() || from.empty()) d.refuse("a vector is empty");
  if (d.in.type != Type::b128) return emit_move(d, to, 0, from, 0);
  d.in.type = Type::b64;
  const uint32_t to_row = to.size() == 1 ? d.row_of(to[0], Type::b128) : 0;
  const uint32_t from_row = from.size() == 1 ? d.row_of(from[0], Type::b128) : 0;
  for (const size_t half : {0, 1})
    emit_move(d, to.subspan(half * (to.size() / 2), to.size() / 2), to_row + half,
              from.subspan(half * (from.size() / 2), from.size() / 2), from_row + half);
}

Type integer_type(Decoder& d) {
  return d.type({Type::u16, Type::u32, Type::u64, Type::s16, Type::s32, Type::s64});
}

void decode_carry_chain(Decoder& d) {
  const bool multiply = d.opcode.starts_with("mad");
  d.in.flags = (d.opcode.ends_with('c') ? carry_in : 0) | (d.take("cc") ? carry_out : 0) |
               (d.opcode.starts_with("sub") ? subtracts : 0) | (multiply ? multiplies : 0);
  if (multiply) d.in.mode = d.require_one_of({"lo", "hi"});
  d.in.type = integer_type(d);
  d.expect_operands(3 + multiply);
  d.output(d[0]);
  d.output_row(d.carry_row());
  for (size_t i = 1; i < d.size(); ++i) d.input(d[i]);
  d.emit(add_with_carry);
}

Handler decode_multiply(Decoder& d) {
  const bool adds = d.opcode.starts_with("mad");
  d.in.mode = d.require_one_of({"lo", "hi", "wide"});
  d.in.type = integer_type(d);
  d.simple(2 + adds);
  if (d.opcode.ends_with("24")) return each_lane<multiply_24>;
  d.in.saturate = adds && d.in.mode == high_half && d.take("sat");
  if (d.in.mode == high_half) return each_lane<multiply_high>;
  if (!adds) d.constant(0);
  if (d.in.mode == low_half) return lanewise([](Arguments x) { return x.a * x.b + x.c; });
  return lanewise(
      [](Arguments x) { return extend(x.in.type, x.a) * extend(x.in.type, x.b) + x.c; });
}

Handler decode_arithmetic(Decoder& d) {
  const std::string_view op = d.opcode;
  if (op == "mul" || op == "mad" || op == "mul24" || op == "mad24") return decode_multiply(d);
  if (is_pair(d.next_type()) && (op == "add" || op == "min" || op == "max")) {
    d.require_sm(90);
    d.in.mode = op == "add" ? 0 : op == "min" ? 1 : 2;
    d.in.saturate = d.take("relu");
    d.in.type = d.type();
    d.simple(2);
    return each_lane<pair_arithmetic>;
  }
  const auto operands = [&](size_t count) {
    d.in.type = integer_type(d);
    d.simple(count);
  };
  if (op == "add" || op == "sub") {
    operands(2);
    d.in.mode = op == "sub";
    if (d.take("sat"))
      return lanewise([](Arguments x) {
        return saturate_s32(sign_extend(x.a, 32) + (x.in.mode ? -1 : 1) * sign_extend(x.b, 32));
      });
    return op == "add" ? lanewise([](Arguments x) { return x.a + x.b; })
                       : lanewise([](Arguments x) { return x.a - x.b; });
  }
  if (op == "min" || op == "max") {
    operands(2);
    d.in.mode = op == "min";
    d.in.saturate = d.take("relu");
    if (d.in.saturate) d.require_sm(90);
    return lanewise([](Arguments x) {
      const Word value = less(x.in.type, x.a, x.b) == (x.in.mode != 0) ? x.a : x.b;
      return x.in.saturate && (value >> 31 & 1) ? 0 : value;
    });
  }
  if (op == "div" || op == "rem") {
    operands(2);
    d.in.mode = op == "rem";
    return each_lane<divide>;
  }
  if (op == "neg" || op == "abs") {
    operands(1);
    return op == "neg"
               ? lanewise([](Arguments x) { return 0 - x.a; })
               : lanewise([](Arguments x) { return signed_value(x, x.a) < 0 ? 0 - x.a : x.a; });
  }
  if (op == "sad") {
    operands(3);
    return lanewise(
        [](Arguments x) { return x.c + (less(x.in.type, x.a, x.b) ? x.b - x.a : x.a - x.b); });
  }
  if (op == "dp4a" || op == "dp2a") {
    d.in.count = op == "dp4a" ? 4 : 2;
    if (op == "dp2a") d.in.mode = d.require_one_of({"lo", "hi"});
    operands(3);
    d.in.source_type = d.type({Type::u32, Type::s32});
    return each_lane<dot_product>;
  }
  return nullptr;
}

/// `lop3.or d|p, a, b, c, table, q` also sets p to `d != 0 || q`. Returns the handler of that step.
Handler decode_tested_look_up(Decoder& d, bool with_and) {
  d.in.type = d.type({Type::b32});
  d.expect_operands(6);
  if (d[0].kind != Term::Kind::pair) d.refuse("expected a result and a predicate");
  const uint32_t bits = d.new_row();
  d.output_row(bits);
  for (size_t i = 1; i < 5; ++i) d.input(d[i]);
  d.emit(each_lane<look_up_bits>);
  d.output(d[0].parts[0]);
  d.input_row(bits);
  d.emit(move_register);
  d.output(d[0].parts[1]);
  d.input_row(bits);
  d.input(d[5], Type::pred);
  d.in.mode = with_and;
  return lanewise([](Arguments x) -> Word {
    const bool any = (x.a & low_bits(32)) != 0, other = (x.b & 1) != 0;
    return x.in.mode != 0 ? any && other : any || other;
  });
}

Handler decode_bitwise(Decoder& d) {
  const std::string_view op = d.opcode;
  const auto operands = [&](size_t count, Op kind = Op::compute) {
    d.in.type = d.type({Type::pred, Type::b16, Type::b32, Type::b64, Type::u16, Type::u32,
                        Type::u64, Type::s16, Type::s32, Type::s64});
    d.in.op = kind;
    d.simple(count);
  };
  const auto take_clamp = [&] { d.in.saturate = d.require_one_of({"wrap", "clamp"}) == 1; };
  if (op == "and" || op == "or") {
    operands(2, Op::mask);
    d.in.mode = op == "or";
    return op == "and" ? lanewise([](Arguments x) { return x.a & x.b; })
                       : lanewise([](Arguments x) { return x.a | x.b; });
  }
  if (op == "shl" || op == "shr") {
    operands(2, Op::shift);
    d.in.mode = op == "shr";
    return op == "shl" ? lanewise([](Arguments x) { return shift_left(x.a, x.b); })
                       : lanewise([](Arguments x) { return shift_right(x.in.type, x.a, x.b); });
  }
  if (op == "xor") {
    operands(2, Op::bitwise);
    return lanewise([](Arguments x) { return x.a ^ x.b; });
  }
  if (op == "not") {
    operands(1, Op::bitwise);
    return lanewise([](Arguments x) { return ~x.a; });
  }
  if (op == "cnot") {
    operands(1);
    return lanewise([](Arguments x) -> Word { return extend(x.in.type, x.a) == 0; });
  }
  if (op == "lop3") {
    const int join = d.take_one_of({"or", "and"});
    if (join >= 0) return decode_tested_look_up(d, join == 1);
    operands(4, Op::bitwise);
    return each_lane<look_up_bits>;
  }
  if (op == "prmt") {
    d.in.mode = d.take_one_of({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"}) + 1;
    operands(3, Op::permute);
    return lanewise([](Arguments x) { return permute_bytes(x.a, x.b, x.c, x.in.mode); });
  }
  if (op == "shf") {
    d.in.mode = d.require_one_of({"l", "r"});
    take_clamp();
    operands(3);
    return each_lane<funnel_shift>;
  }
  if (op == "popc") {
    operands(1);
    return lanewise([](Arguments x) -> Word { return std::popcount(extend(x.in.type, x.a)); });
  }
  if (op == "clz") {
    operands(1);
    return lanewise([](Arguments x) -> Word {
      return bits_of(x.in.type) - std::bit_width(extend(x.in.type, x.a));
    });
  }
  if (op == "bmsk" || op == "szext") {
    take_clamp();
    operands(2);
    return op == "szext" ? each_lane<extend_field> : lanewise([](Arguments x) {
      return low_bits(count_operand(x.in, x.b)) << count_operand(x.in, x.a);
    });
  }
  struct Plain {
    std::string_view opcode;
    size_t inputs;
    Handler handler;
  };
  static constexpr Plain plain[] = {{"bfe", 3, each_lane<extract_field>},
                                    {"bfi", 4, each_lane<insert_field>},
                                    {"bfind", 1, each_lane<find_top_bit>},
                                    {"brev", 1, each_lane<reverse_bits>},
                                    {"fns", 3, each_lane<find_nth_bit>}};
  for (const Plain& entry : plain) {
    if (entry.opcode != op) continue;
    if (op == "bfind") d.in.mode = d.take("shiftamt");
    operands(entry.inputs);
    return entry.handler;
  }
  return nullptr;
}

}  // namespace

Word permute_bytes(uint32_t a, uint32_t b, uint32_t selector, int mode) {
  // For each mode but the default, the selector that each value of the low two bits stands for.
  static constexpr uint16_t selectors[6][4] = {
      {0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123},
      {0x0000, 0x1111, 0x2222, 0x3333}, {0x3210, 0x3211, 0x3222, 0x3333},
      {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232}};
  if (mode != 0) selector = selectors[mode - 1][selector & 3];
  const Word both = Word{b} << 32 | a;
  Word result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const Word byte = both >> (8 * (selector & 7)) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << (8 * i);
  }
  return result;
}

Step move_register(Warp& warp, const Instruction& in, Lanes lanes) {
  return lanewise([](Arguments x) { return x.a; })(warp, in, lanes);
}

bool decode_move(Decoder& d) {
  if (d.opcode != "mov") return false;
  decode_mov(d);
  return true;
}

bool decode_integer(Decoder& d) {
  const std::string_view op = d.opcode;
  if (op == "addc" || op == "subc" || op == "madc" ||
      (d.has("cc") && (op == "add" || op == "sub" || op == "mad"))) {
    decode_carry_chain(d);
    return true;
  }
  Handler handler = decode_arithmetic(d);
  if (handler == nullptr) handler = decode_bitwise(d);
  if (handler != nullptr) d.emit(handler);
  return handler != nullptr;
}

}  // namespace kiln::sim
