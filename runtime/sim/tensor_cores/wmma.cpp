// wmma. The ISA leaves its fragments' layouts open. Accumulators lie as on Hopper, since programs
// lean on that; A and B are simply dealt out to the lanes in order.
#include <cmath>
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

enum Matrix : uint8_t { a, b, c };

/// Its `outer` axis is M, or N for B. Its `inner` axis is K, or N for C.
struct Fragment {
  /// `target` has a byte each for M, N and K.
  Fragment(const Instruction& in, Matrix matrix, Type type)
      : matrix(matrix),
        bits(bits_of(type)),
        outer(in.target >> (matrix == b ? 8 : 0) & 0xFF),
        inner(in.target >> (matrix == c ? 8 : 16) & 0xFF),
        elements(type == Type::f16 && matrix != c ? 16 : outer * inner / warp_size) {}

  int per_register() const { return std::max(32 / bits, 1); }
  int registers() const { return elements / per_register(); }

  /// Where a lane's element `i` lies: `outer index * inner + inner index`.
  int position(int lane, int i) const {
    if (matrix != c) return (lane * elements + i) % (outer * inner);
    const int across = lane / 4 + 8 * (i / 2 % 2), along = 2 * (lane % 4) + i % 2;
    if (outer == 32) return (across + 16 * (i / 4)) * inner + along;
    if (inner == 32) return along * inner + across + 16 * (i / 4);
    return across * inner + along + 8 * (i / 4);
  }

  Matrix matrix;
  int bits, outer, inner, elements;
};

// Operands: a row for addresses, the base, the stride, and the registers, which a load has first.
// `mode` is the matrix, and `flags` is 1 if the inner axis is the one that has the stride.
template <bool loads>
Step transfer_fragment(Warp& warp, const Instruction& in, Lanes) {
  const Fragment fragment(in, static_cast<Matrix>(in.mode), in.type);
  const int scratch = in.outputs, first = loads ? 0 : 3;
  const Word stride = static_cast<uint32_t>(warp.row(in, scratch + 2)[0]);
  const Word base = warp.address(in, scratch + 1, 0);
  if (base % 16 != 0 || stride * fragment.bits % 128 != 0)
    fail(Finding::misaligned, "a wmma matrix's address and stride must be multiples of 16 bytes",
         {describe_step(warp, in, 0)});
  // No program knows which lane takes which element, so the warp acts as one.
  warp.synchronize(all_lanes);
  if (loads && warp.poison.active()) clear_poison(warp, in, all_lanes);
  const int step = fragment.bits < 8 ? fragment.per_register() : 1;
  for (int i = 0; i < fragment.elements; i += step) {
    for (int lane = 0; lane < warp_size; ++lane) {
      const int position = fragment.position(lane, i);
      const Word x = position / fragment.inner, y = position % fragment.inner;
      warp.row(in, scratch)[lane] =
          base + (in.flags != 0 ? y * stride + x : x * stride + y) * fragment.bits / 8;
    }
    LaneData data(step * fragment.bits / 8);
    const uint32_t row = in.operands[first + i / fragment.per_register()].row;
    const int byte = i % fragment.per_register() * fragment.bits / 8;
    const auto part = [&](int lane) {
      return reinterpret_cast<uint8_t*>(&warp.row(row)[lane]) + byte;
    };
    if (loads) {
      load_lanes(warp, in, scratch, all_lanes, data);
      for (int lane = 0; lane < warp_size; ++lane)
        std::memcpy(part(lane), data.of(lane), data.size);
      if (data.poisoned != 0) warp.poison.activate(warp.launch->program.rows + 1);
      for (const int lane : each(data.poisoned)) {
        warp.poison[row].set(lane, warp.poison[row].bytes[lane] | data.poison[lane] << byte);
        warp.poison[row].origin = data.origin;
      }
      continue;
    }
    for (int lane = 0; lane < warp_size; ++lane) std::memcpy(data.of(lane), part(lane), data.size);
    for (const int lane : each(warp.poison.active() ? warp.poison[row].lanes : 0)) {
      data.poison[lane] = warp.poison[row].bytes[lane] >> byte & low_bits(data.size);
      if (data.poison[lane] != 0) data.poisoned |= lane_bit(lane);
      data.origin = warp.poison[row].origin;
    }
    store_lanes(warp, in, scratch, all_lanes, data);
  }
  warp.synchronize(all_lanes);
  return Step::next;
}

struct Elements {
  std::array<double, 1024> values;
  uint32_t bad_outers = 0;  ///< A bit for each outer index that has poison.
};

/// Reads a fragment, and moves `operand` past it.
Elements read_fragment(Warp& warp, const Instruction& in, int& operand, Matrix matrix, Type type,
                       Origin& origin) {
  const Fragment fragment(in, matrix, type);
  Elements result;
  for (int i = 0; i < fragment.elements; ++i) {
    const uint32_t row = in.operands[operand + i / fragment.per_register()].row;
    const int shift = i % fragment.per_register() * fragment.bits;
    for (int lane = 0; lane < warp_size; ++lane) {
      const Word bits = warp.row(row)[lane] >> shift;
      const int position = fragment.position(lane, i);
      result.values[position] =
          is_float(type) ? to_double(type, bits) : static_cast<int64_t>(extend(type, bits));
      if (!warp.poison.active() || !(warp.poison[row].bytes[lane] >> shift / 8 & 1)) continue;
      result.bad_outers |= 1U << position / fragment.inner;
      origin = warp.poison[row].origin;
    }
  }
  operand += fragment.registers();
  return result;
}

// Operands: D, A, B, C. `second_type` is C's, and `mode` is 1 to count the bits that differ.
Step multiply_fragments(Warp& warp, const Instruction& in, Lanes) {
  int operand = in.outputs;
  Origin origin;
  const Elements left = read_fragment(warp, in, operand, a, in.source_type, origin);
  const Elements right = read_fragment(warp, in, operand, b, in.source_type, origin);
  const Elements addend = read_fragment(warp, in, operand, c, in.second_type, origin);
  const Fragment result(in, c, in.type);
  const int depth = in.target >> 16;
  if (warp.poison.active()) clear_poison(warp, in, all_lanes);
  for (int i = 0; i < result.elements; ++i)
    for (int lane = 0; lane < warp_size; ++lane) {
      const int position = result.position(lane, i);
      const int m = position / result.inner, n = position % result.inner;
      double sum = addend.values[position];
      for (int k = 0; k < depth; ++k) {
        const double x = left.values[m * depth + k], y = right.values[n * depth + k];
        sum = in.mode != 0 ? sum + (x != y) : fused_doubles(x, y, sum, in.round);
      }
      if (in.saturate && in.type == Type::s32) sum = std::clamp<double>(sum, INT32_MIN, INT32_MAX);
      const Word bits =
          in.type == Type::s32 ? static_cast<int64_t>(sum) : from_double(in.type, sum);
      const uint32_t row = in.operands[i / result.per_register()].row;
      const int shift = i % result.per_register() * result.bits;
      warp.row(row)[lane] = (warp.row(row)[lane] & low_bits(shift)) | bits << shift;
      if (!(((left.bad_outers | addend.bad_outers) >> m | right.bad_outers >> n) & 1)) continue;
      warp.poison[row].set(lane, 0xFF);
      warp.poison[row].origin = origin;
    }
  return Step::next;
}

Type take_type(Decoder& d, bool accumulates) {
  if (accumulates) return d.type({Type::f16, Type::f32, Type::f64, Type::s32});
  return d.type({Type::f16, Type::bf16, Type::tf32, Type::f64, Type::s8, Type::u8, Type::s4,
                 Type::u4, Type::b1});
}

int count_registers(Decoder& d, Matrix matrix, Type type) {
  const int m = d.in.target & 0xFF, n = d.in.target >> 8 & 0xFF, k = d.in.target >> 16;
  const int bits = bits_of(type);
  const bool fits = matrix == c  ? true
                    : bits == 64 ? m * n == 64 && k == 4
                    : bits == 32 ? m == 16 && k == 8
                    : bits >= 8  ? m * n == 256 && k == 16
                                 : m * n == 64 && k * bits == 128;
  if (!fits) d.refuse("there is no such shape for that type");
  return Fragment(d.in, matrix, type).registers();
}

void decode_product(Decoder& d) {
  Instruction& in = d.in;
  d.require_one_of({"row", "col"});
  d.require_one_of({"row", "col"});
  in.mode = d.take_one_of({"and", "xor"}) == 1;
  d.take("popc");
  d.take_rounding();
  in.saturate = d.take("satfinite");
  in.type = take_type(d, true);
  in.source_type = Type::f16;
  if (const Type next = d.next_type(); next != Type::f16 && next != Type::f32) {
    in.source_type = take_type(d, false);
    d.type({in.source_type});
  }
  in.second_type = take_type(d, true);
  if (is_float(in.type) != is_float(in.source_type) ||
      is_float(in.type) != is_float(in.second_type))
    d.refuse("cannot mix integers and floats");
  d.expect_operands(4);
  d.outputs(d[0], count_registers(d, c, in.type));
  d.inputs(d[1], count_registers(d, a, in.source_type), in.source_type);
  d.inputs(d[2], count_registers(d, b, in.source_type), in.source_type);
  d.inputs(d[3], count_registers(d, c, in.second_type), in.second_type);
  d.emit(multiply_fragments);
}

void decode_transfer(Decoder& d, bool loads) {
  Instruction& in = d.in;
  in.mode = loads ? d.require_one_of({"a", "b", "c"}) : d.require_one_of({"d"}) + c;
  const auto matrix = static_cast<Matrix>(in.mode);
  in.flags = d.require_one_of({"row", "col"}) != (matrix == b);
  in.type = take_type(d, matrix == c);
  const int registers = count_registers(d, matrix, in.type);
  d.expect_operands(2, 3);
  if (loads) d.outputs(d[0], registers);
  d.input_row(d.new_row());
  in.space = d.address(d[loads], d.take_space());
  const Fragment fragment(in, matrix, in.type);
  if (d.size() == 3)
    d.input(d[2]);
  else
    d.constant(in.flags != 0 ? fragment.outer : fragment.inner);
  if (!loads) d.inputs(d[1], registers, in.type);
  in.has_effect = !loads;
  d.emit(loads ? transfer_fragment<true> : transfer_fragment<false>);
}

}  // namespace

bool decode_wmma(Decoder& d) {
  if (d.opcode != "wmma") return false;
  const int kind = d.require_one_of({"load", "store", "mma"});
  d.require("sync");
  d.require("aligned");
  const auto [m, n, k] = d.shape();
  if (m % 8 != 0 || n % 8 != 0 || (m * n != 64 && m * n != 256) || k > 128)
    d.refuse("there is no such shape");
  d.in.target = m | n << 8 | k << 16;
  d.in.meeting = Meeting::whole;
  d.in.op = Op::transfer;
  if (kind == 2)
    decode_product(d);
  else
    decode_transfer(d, kind == 0);
  return true;
}

}  // namespace kiln::sim
