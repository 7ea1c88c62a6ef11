// The video instructions, on whole words, halves or bytes, in the forms that have no selectors.
#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

enum Operation : uint8_t { add, sub, absdiff, min, max, avrg, shl, shr, set };
constexpr std::string_view names[] = {"vadd",  "vsub", "vabsdiff", "vmin", "vmax",
                                      "vavrg", "vshl", "vshr",     "vset"};
// `flags` say how the results join the third operand.
enum Join : uint8_t { alone, with_add, with_min, with_max };

int64_t part(Type type, Word value, int bits) {
  return is_signed(type) ? sign_extend(value, bits) : value & low_bits(bits);
}

// `target` has a bit for each outcome that makes vset true, or is 1 for a shift that wraps.
int64_t evaluate(const Instruction& in, int64_t a, int64_t b) {
  const int amount = in.target != 0 ? b & 31 : std::clamp<int64_t>(b, 0, 32);
  switch (in.mode) {
    case add: return a + b;
    case sub: return a - b;
    case absdiff: return std::abs(a - b);
    case min: return std::min(a, b);
    case max: return std::max(a, b);
    case avrg: return (a + b + (a + b >= 0)) >> 1;
    case shl: return sign_extend(static_cast<Word>(a) << amount, 34);
    case shr: return a >> amount;
    default: return in.target >> (a < b ? 0 : a == b ? 1 : 2) & 1;
  }
}

Word video(const Arguments& x) {
  const Instruction& in = x.in;
  const int bits = 32 / in.count;
  const int64_t most = low_bits(bits - is_signed(in.type)), least = is_signed(in.type) ? ~most : 0;
  int64_t result = in.flags == alone ? 0 : part(in.type, x.c, 32);
  for (int shift = 0; shift < 32; shift += bits) {
    int64_t value = evaluate(in, part(in.source_type, x.a >> shift, bits),
                             part(in.second_type, x.b >> shift, bits));
    if (in.saturate) value = std::clamp(value, least, most);
    result = in.flags == alone      ? result | (value & low_bits(bits)) << shift
             : in.flags == with_add ? result + value
             : in.flags == with_min ? std::min(result, value)
                                    : std::max(result, value);
  }
  return result;
}

}  // namespace

bool decode_video(Decoder& d) {
  const int count = d.opcode.ends_with('4') ? 4 : d.opcode.ends_with('2') ? 2 : 1;
  const auto* name = std::ranges::find(names, d.opcode.substr(0, d.opcode.size() - (count > 1)));
  if (name == std::end(names)) return false;
  Instruction& in = d.in;
  in.mode = name - names;
  in.count = count;
  in.type = in.mode == set ? Type::u32 : d.type({Type::u32, Type::s32});
  in.source_type = d.type({Type::u32, Type::s32});
  in.second_type = d.type({Type::u32, Type::s32});
  in.saturate = d.take("sat");
  if (in.mode == set) in.target = d.require_one_of({"lt", "eq", "le", "gt", "ne", "ge"}) + 1;
  if (in.mode == shl || in.mode == shr) in.target = d.require_one_of({"clamp", "wrap"});
  // Hopper lets this one sum wrap, whatever the ISA says.
  if (d.opcode == "vadd" && !is_signed(in.type) && !is_signed(in.source_type) &&
      !is_signed(in.second_type))
    in.saturate = false;
  in.flags = d.take_one_of({"add", "min", "max"}) + 1;
  d.simple(count > 1 || in.flags != alone ? 3 : 2);
  d.emit(each_lane<video>);
  return true;
}

}  // namespace kiln::sim
