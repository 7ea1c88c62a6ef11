// Comparisons and selections.
#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

// A comparison's `mode` has a bit for each outcome that makes it true.
enum Outcome : uint8_t { less = 1, equal = 2, greater = 4, unordered = 8 };
// Its `flags` say how the result is combined with a predicate.
enum Combine : uint8_t { alone, with_and, with_or, with_xor };

template <class T>
Word holds(uint8_t mode, T a, T b) {
  return (mode & (a < b ? less : a == b ? equal : a > b ? greater : unordered)) != 0;
}

Word compare_integers(const Instruction& in, Type type, Word a, Word b) {
  const int unused = 64 - bits_of(type);
  const Word bias = Word{!is_signed(type)} << 63;
  return holds<int64_t>(in.mode, (a << unused) ^ bias, (b << unused) ^ bias);
}

Word compare(const Instruction& in, Type type, Word a, Word b) {
  if (!is_float(type)) return compare_integers(in, type, a, b);
  return holds(in.mode, to_double(type, a, in.flush), to_double(type, b, in.flush));
}

Word combine(const Instruction& in, Word result, Word predicate) {
  switch (in.flags) {
    case with_and: return result & predicate & 1;
    case with_or: return (result | predicate) & 1;
    case with_xor: return (result ^ predicate) & 1;
    default: return result & 1;
  }
}

// Operands: p, q, a, b and maybe c. For pairs, q compares the upper halves; else it is not p.
Step set_predicates(Warp& warp, const Instruction& in, Lanes lanes) {
  const Type type = element_of(in.source_type);
  for (const int lane : each(lanes)) {
    const Word a = warp.row(in, 2)[lane], b = warp.row(in, 3)[lane], c = warp.row(in, 4)[lane];
    const Word first = compare(in, type, a, b);
    const Word second = is_pair(in.source_type) ? compare(in, type, a >> 16, b >> 16) : ~first;
    warp.row(in, 0)[lane] = combine(in, first, c);
    warp.row(in, 1)[lane] = combine(in, second, c);
  }
  return Step::next;
}

Word set_value(const Arguments& x) {
  const Type source = element_of(x.in.source_type), type = element_of(x.in.type);
  const Word truth = is_float(type) ? from_double(type, 1) : ~Word{0};
  const auto result = [&](int shift) {
    return combine(x.in, compare(x.in, source, x.a >> shift, x.b >> shift), x.c) * truth;
  };
  return is_pair(x.in.source_type) ? (result(0) & 0xFFFF) | result(16) << 16 : result(0);
}

Word select_by_sign(const Arguments& x) {
  return compare(x.in, x.in.source_type, x.c, 0) ? x.a : x.b;
}

Type comparable_type(Decoder& d) {
  return d.type({Type::b16, Type::b32, Type::b64, Type::u16, Type::u32, Type::u64, Type::s16,
                 Type::s32, Type::s64, Type::f16, Type::f16x2, Type::bf16, Type::bf16x2, Type::f32,
                 Type::f64});
}

void decode_comparison(Decoder& d) {
  Instruction& in = d.in;
  // In the order of their outcomes' bits, from 1; then the unsigned names of four of them.
  const int index = d.require_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu",
                                      "equ", "leu", "gtu", "neu", "geu", "lo", "ls", "hi", "hs"});
  constexpr uint8_t unsigned_modes[] = {less, less | equal, greater, greater | equal};
  in.mode = index < 14 ? index + 1 : unsigned_modes[index - 14];
  in.flags = d.take_one_of({"and", "or", "xor"}) + 1;
  in.flush = d.take("ftz");
  in.type = d.opcode == "set" ? comparable_type(d) : Type::pred;
  in.source_type = comparable_type(d);
  d.expect_operands(in.flags == alone ? 3 : 4);

  const bool plain = in.flags == alone && !in.flush && d[0].kind != Term::Kind::pair &&
                     (!is_float(in.source_type) || in.source_type == Type::f32);
  if (d.opcode == "set" || plain)
    d.output(d[0]);
  else
    d.output_pair(d[0]);
  d.input(d[1], in.source_type);
  d.input(d[2], in.source_type);
  if (in.flags != alone) d.input(d[3], Type::pred);

  if (d.opcode == "set") return d.emit(each_lane<set_value>);
  if (!plain) return d.emit(set_predicates);
  d.emit(is_float(in.source_type)
             ? lanewise([](Arguments x) { return holds(x.in.mode, as_float(x.a), as_float(x.b)); })
             : lanewise(
                   [](Arguments x) { return compare_integers(x.in, x.in.source_type, x.a, x.b); }));
}

}  // namespace

bool decode_compare(Decoder& d) {
  if (d.opcode == "setp" || d.opcode == "set") {
    decode_comparison(d);
    return true;
  }
  if (d.opcode != "selp" && d.opcode != "slct") return false;
  d.in.type = comparable_type(d);
  d.expect_operands(4);
  d.output(d[0]);
  d.input(d[1], d.in.type);
  d.input(d[2], d.in.type);
  if (d.opcode == "selp") {
    d.in.op = Op::select;
    d.input(d[3], Type::pred);
    d.emit(lanewise([](Arguments x) { return x.c & 1 ? x.a : x.b; }));
  } else {
    d.in.flush = d.take("ftz");
    d.in.source_type = d.type({Type::s32, Type::f32});
    d.in.mode = greater | equal;
    d.input(d[3], d.in.source_type);
    d.emit(each_lane<select_by_sign>);
  }
  return true;
}

}  // namespace kiln::sim
