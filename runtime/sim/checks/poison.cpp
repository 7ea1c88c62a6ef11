#include "runtime/sim/checks/poison.h"

#include "runtime/sim/checks/report.h"
#include "runtime/sim/instructions/lanewise.h"

namespace kiln::sim {
namespace {

constexpr uint8_t all_bytes = 0xFF;

/// Each byte of the result is all ones where that bit of `bytes` is set.
Word as_bits(uint8_t bytes) {
  Word bits = 0;
  for (const int byte : each(bytes)) bits |= Word{0xFF} << (8 * byte);
  return bits;
}

uint8_t as_bytes(Word bits) {
  uint8_t bytes = 0;
  for (int byte = 0; byte < 8; ++byte) bytes |= ((bits >> (8 * byte) & 0xFF) != 0) << byte;
  return bytes;
}

/// The poisoned bytes of one output, in one lane.
uint8_t poison_of(Warp& warp, const Instruction& in, int output, int lane) {
  const auto value = [&](int input) { return warp.row(in, in.outputs + input)[lane]; };
  const auto poison = [&](int input, int of_lane = -1) -> uint8_t {
    return warp.poison[in.operands[in.outputs + input].row].bytes[of_lane < 0 ? lane : of_lane];
  };
  const int width = std::max(bytes_of(in.type), 1), half = width / 2;
  const Word own = low_bits(width);
  uint8_t any = 0;
  for (int input = 0; input < in.inputs; ++input) any |= poison(input);

  switch (in.op) {
    case Op::move:
    case Op::bitwise: return any & own;
    case Op::pack: {
      const int part = width / in.inputs;
      Word bytes = 0;
      for (int i = 0; i < in.inputs; ++i) bytes |= (poison(i) & low_bits(part)) << (i * part);
      return bytes;
    }
    case Op::unpack:
      return poison(0) >> (output * width / in.outputs) & low_bits(width / in.outputs);
    case Op::select: return poison(2) != 0 ? all_bytes : poison(value(2) & 1 ? 0 : 1);
    case Op::permute:
      if (poison(2) != 0) return all_bytes;
      return as_bytes(permute_bytes(as_bits(poison(0)), as_bits(poison(1)), value(2), in.mode));
    case Op::mask: {  // `mode` is the bit that decides an and or an or by itself.
      const Word flip = in.mode != 0 ? ~Word{0} : 0;
      const Word a = as_bits(poison(0)), b = as_bits(poison(1));
      return as_bytes((a | b) & (a | (value(0) ^ flip)) & (b | (value(1) ^ flip)) &
                      low_bits(bits_of(in.type)));
    }
    case Op::shift: {  // Moving poison as the instruction moves bits is exact.
      if (poison(1) != 0) return all_bytes;
      const Word bits = as_bits(poison(0));
      return as_bytes(in.mode != 0 ? shift_right(in.type, bits, value(1))
                                   : shift_left(bits, value(1))) &
             own;
    }
    case Op::convert:
      if (!is_float(in.type) && !is_float(in.source_type) && !in.saturate)
        return as_bytes(extend(in.source_type, as_bits(any))) & own;
      if (is_pair(in.type) && in.inputs == 2)
        return (poison(0) != 0 ? low_bits(half) << half : 0) |
               (poison(1) != 0 ? low_bits(half) : 0);
      any &= low_bits(bytes_of(in.source_type));
      break;
    case Op::shuffle:
      if (output != 0) return 0;
      return poison(0, shuffle_source(in.mode, lane, value(1), value(2)).lane);
    default:
      // Votes, matches and reductions mix the values of all members.
      if (in.meeting == Meeting::members &&
          (warp.poison[in.operands[in.outputs].row].lanes & value(in.inputs - 1) & warp.live))
        return all_bytes;
      if (is_pair(in.type))
        return (any & low_bits(half) ? low_bits(half) : 0) |
               (any >> half & low_bits(half) ? low_bits(half) << half : 0);
  }
  return any != 0 ? all_bytes : 0;
}

}  // namespace

uint32_t Poison::in_local(int lane, uint32_t offset, uint32_t bytes, Origin& origin) const {
  uint32_t poisoned = 0;
  for (uint32_t byte = 0; byte < bytes && !locals_.empty(); ++byte) {
    const auto found = locals_.find((offset + byte) * warp_size + lane);
    if (found == locals_.end()) continue;
    poisoned |= 1U << byte;
    origin = found->second;
  }
  return poisoned;
}

void Poison::set_local(int lane, uint32_t offset, uint32_t bytes, uint32_t poisoned,
                       const Origin& origin) {
  if (poisoned == 0 && locals_.empty()) return;
  for (uint32_t byte = 0; byte < bytes; ++byte, poisoned >>= 1) {
    const uint32_t key = (offset + byte) * warp_size + lane;
    if (poisoned & 1)
      locals_[key] = origin;
    else
      locals_.erase(key);
  }
}

void clear_poison(Warp& warp, const Instruction& in, Lanes lanes) {
  for (int output = 0; output < in.outputs; ++output) {
    Poison::Row& row = warp.poison[in.operands[output].row];
    for (const int lane : each(row.lanes & lanes)) row.set(lane, 0);
  }
}

void spread_poison(Warp& warp, const Instruction& in, Lanes lanes) {
  if (in.op == Op::transfer || in.op == Op::wgmma) return;
  const Poison::Row* cause = nullptr;
  for (int i = in.outputs; i < in.outputs + in.inputs; ++i) {
    if (in.has_effect)
      require_defined(warp, in, in.operands[i].row, lanes, "is an operand of a synchronisation");
    if (warp.poison[in.operands[i].row].lanes & lanes) cause = &warp.poison[in.operands[i].row];
  }
  if (cause == nullptr) return clear_poison(warp, in, lanes);
  // An output may also be an input, so none changes until all are known.
  std::vector<Poison::Row> results;
  for (int output = 0; output < in.outputs; ++output) {
    results.push_back(warp.poison[in.operands[output].row]);
    results.back().origin = cause->origin;
    for (const int lane : each(lanes)) results.back().set(lane, poison_of(warp, in, output, lane));
  }
  for (int output = 0; output < in.outputs; ++output)
    if (in.operands[output].row != 0) warp.poison[in.operands[output].row] = results[output];
}

void require_defined(Warp& warp, const Instruction& in, uint32_t row, Lanes lanes,
                     const char* use) {
  if (!warp.poison.active()) return;
  if (const Lanes poisoned = warp.poison[row].lanes & lanes)
    report_poison(warp, in, first_lane(poisoned), warp.poison[row].origin, use);
}

void report_poison(Warp& warp, const Instruction& in, int lane, const Origin& origin,
                   const char* use) {
  Launch& launch = *warp.launch;
  if (launch.has_deferred()) return;
  // A write that races with the read may yet come, and would be the better report.
  launch.defer(finding(
      Finding::uninitialized,
      origin.byte == nullptr ? "a shuffle reads a lane that takes no part in it"
                             : cat(describe_byte(launch, origin.owner, origin.byte, origin.pc),
                                   " is read but was never written"),
      {"read " + describe_site(launch, origin.pc, warp.cluster->index, origin.warp, origin.lane),
       cat("the value ", use, " ", describe_step(warp, in, lane)),
       origin.byte == nullptr ? "keep every lane running until the shuffle, or mask its result"
                              : "write it first, or mask the value before it is used"}));
}

}  // namespace kiln::sim
