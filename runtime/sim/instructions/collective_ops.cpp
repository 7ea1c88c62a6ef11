// Instructions that exchange values between a warp's lanes. By the ISA, none orders memory.
#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

enum ReduceFlag : uint8_t { magnitudes = 1, nan_wins = 2 };

using Row = std::array<Word, warp_size>;

/// A copy of an input, which may also be the output.
Row copy_of(Warp& warp, const Instruction& in, int operand) {
  Row row;
  std::copy_n(warp.row(in, operand), warp_size, row.begin());
  return row;
}

Lanes members_of(Warp& warp, const Instruction& in, Lanes lanes, int lane) {
  return warp.row(in, in.outputs + in.inputs - 1)[lane] & lanes;
}

/// Cooperative groups let one lane acquire for its warp, and tell the rest by a shuffle.
void share_what_was_acquired(Warp& warp, Lanes lanes) {
  if (lanes != warp.live || warp.launch->options.strict) return;
  warp.clocks.merge();
  warp.unfenced.back().merge();
}

// Operands: d, p, a, b, c, members.
Step shuffle(Warp& warp, const Instruction& in, Lanes lanes) {
  share_what_was_acquired(warp, lanes);
  const Row values = copy_of(warp, in, 2);
  const Word *b = warp.row(in, 3), *c = warp.row(in, 4);
  Word *out = warp.row(in, 0), *in_range = warp.row(in, 1);
  for (const int lane : each(lanes)) {
    const ShuffleSource source = shuffle_source(in.mode, lane, b[lane], c[lane]);
    if (!(lanes & lane_bit(source.lane)) && warp.checks && in.operands[0].row != 0) {
      warp.poison.activate(warp.launch->program.rows + 1);
      Poison::Row& result = warp.poison[in.operands[0].row];
      result.set(lane, 0xFF);
      result.origin = {.pc = warp.pc_of(in), .warp = warp.id, .lane = static_cast<uint16_t>(lane)};
    }
    out[lane] = values[source.lane];
    in_range[lane] = source.in_range;
  }
  return Step::next;
}

Step vote(Warp& warp, const Instruction& in, Lanes lanes) {
  share_what_was_acquired(warp, lanes);
  const Lanes ayes = warp.true_lanes(in.operands[1].row);
  for (const int lane : each(lanes)) {
    const Lanes members = members_of(warp, in, lanes, lane), ballot = ayes & members;
    const Word results[] = {ballot == members, ballot != 0, ballot == members || ballot == 0,
                            ballot};
    warp.row(in, 0)[lane] = results[in.mode];
  }
  return Step::next;
}

// Operands: d, p, a, members.
Step match(Warp& warp, const Instruction& in, Lanes lanes) {
  // libcu++ lets one of the matching lanes end a pipeline for all, with no barrier between.
  if (!warp.launch->options.strict) warp.synchronize(lanes);
  const Row values = copy_of(warp, in, 2);
  for (const int lane : each(lanes)) {
    const Lanes members = members_of(warp, in, lanes, lane);
    Lanes same = 0;
    for (const int other : each(members))
      if (extend(in.type, values[other] ^ values[lane]) == 0) same |= lane_bit(other);
    warp.row(in, 0)[lane] = in.mode == 0 || same == members ? same : 0;
    warp.row(in, 1)[lane] = same == members;
  }
  return Step::next;
}

Step reduce_lanes(Warp& warp, const Instruction& in, Lanes lanes) {
  Row values = copy_of(warp, in, 1);
  if (in.flags & magnitudes)
    for (Word& value : values) value &= low_bits(31);
  const auto reduction = static_cast<Reduction>(in.mode);
  Lanes last = 0;
  Word result = 0;
  for (const int lane : each(lanes)) {
    const Lanes members = members_of(warp, in, lanes, lane) | lane_bit(lane);
    if (std::exchange(last, members) != members) {
      result = values[first_lane(members)];
      for (const int other : each(members & (members - 1)))
        result = in.type == Type::f32
                     ? float_extreme(in.type, result, values[other], reduction == Reduction::max,
                                     false, in.flags & nan_wins)
                     : reduce(reduction, in.type, result, values[other], false);
    }
    warp.row(in, 0)[lane] = result;
  }
  return Step::next;
}

Step elect(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const int leader = first_lane(members_of(warp, in, lanes, lane));
    warp.row(in, 0)[lane] = leader;
    warp.row(in, 1)[lane] = lane == leader;
  }
  return Step::next;
}

Step active_mask(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) warp.row(in, 0)[lane] = lanes;
  return Step::next;
}

}  // namespace

ShuffleSource shuffle_source(int mode, int lane, uint32_t b, uint32_t c) {
  const int offset = b & 31, segment = c >> 8 & 31;
  const int bound = (lane & segment) | (c & 31 & ~segment);
  const int source = mode == 0   ? lane - offset
                     : mode == 1 ? lane + offset
                     : mode == 2 ? lane ^ offset
                                 : (lane & segment) | (offset & ~segment);
  const bool in_range = mode == 0 ? source >= bound : source <= bound;
  return {in_range ? source : lane, in_range};
}

bool decode_collective(Decoder& d) {
  Instruction& in = d.in;
  if (d.opcode == "activemask") {
    d.type({Type::b32});
    d.simple(0);
    d.emit(active_mask);
    return true;
  }
  Handler handler = nullptr;
  size_t inputs = 2;
  if (d.opcode == "shfl") {
    in.mode = d.require_one_of({"up", "down", "bfly", "idx"});
    in.type = d.type({Type::b32});
    in.op = Op::shuffle;
    inputs = 4;
    handler = shuffle;
  } else if (d.opcode == "vote") {
    in.mode = d.require_one_of({"all", "any", "uni", "ballot"});
    d.type({Type::pred, Type::b32});
    handler = vote;
  } else if (d.opcode == "match") {
    in.mode = d.require_one_of({"any", "all"});
    in.type = d.type({Type::b32, Type::b64});
    handler = match;
  } else if (d.opcode == "redux") {
    in.mode = d.require_one_of({"add", "min", "max", "and", "or", "xor"});
    in.type = d.type({Type::b32, Type::u32, Type::s32, Type::f32});
    if (in.type == Type::f32) {
      d.require_specific({100, 103});
      in.flags = (d.take("abs") ? magnitudes : 0) | (d.take("NaN") ? nan_wins : 0);
    }
    handler = reduce_lanes;
  } else if (d.opcode == "elect") {
    d.require_sm(90);
    inputs = 1;
    handler = elect;
  } else {
    return false;
  }
  d.require("sync");
  d.expect_operands(1 + inputs);
  if (handler == vote || handler == reduce_lanes)
    d.output(d[0]);
  else
    d.output_pair(d[0]);
  for (size_t i = 1; i <= inputs; ++i) d.input(d[i]);
  in.meeting = Meeting::members;
  d.emit(handler);
  return true;
}

}  // namespace kiln::sim
