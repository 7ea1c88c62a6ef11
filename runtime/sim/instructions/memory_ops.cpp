// ld, st, and conversions between address spaces.
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/checks/traffic.h"
#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

template <class T>
void unpack_as(Word* row, Lanes lanes, const uint8_t* bytes, uint32_t stride) {
  const auto at = [&](int lane) {
    T value;
    std::memcpy(&value, bytes + size_t{stride} * lane, sizeof value);
    return static_cast<Word>(value);
  };
  if (lanes == all_lanes)
    for (int lane = 0; lane < warp_size; ++lane) row[lane] = at(lane);
  else
    for (const int lane : each(lanes)) row[lane] = at(lane);
}

void to_registers(Warp& warp, const Instruction& in, Lanes lanes, LaneData& data) {
  const int size = bytes_of(in.type);
  if (data.poisoned != 0) warp.poison.activate(warp.launch->program.rows + 1);
  if (warp.poison.active()) clear_poison(warp, in, lanes);
  for (int element = 0; element < in.count; ++element) {
    const auto unpack = in.type == Type::s8    ? unpack_as<int8_t>
                        : in.type == Type::s16 ? unpack_as<int16_t>
                        : in.type == Type::s32 ? unpack_as<int32_t>
                        : size == 1            ? unpack_as<uint8_t>
                        : size == 2            ? unpack_as<uint16_t>
                        : size == 4            ? unpack_as<uint32_t>
                                               : unpack_as<Word>;
    unpack(warp.row(in, element), lanes, data.of(0) + element * size, data.size);
    if (in.operands[element].row == 0) continue;
    for (const int lane : each(data.poisoned)) {
      Poison::Row& row = warp.poison[in.operands[element].row];
      row.set(lane, data.poison[lane] >> (element * size) & low_bits(size));
      row.origin = data.origin;
    }
  }
}

template <class T>
void pack_as(const Word* row, uint8_t* bytes, uint32_t stride) {
  for (int lane = 0; lane < warp_size; ++lane)
    std::memcpy(bytes + size_t{stride} * lane, &row[lane], sizeof(T));
}

void from_registers(Warp& warp, const Instruction& in, Lanes lanes, LaneData& data) {
  const int size = bytes_of(in.type);
  const auto pack = size == 1   ? pack_as<uint8_t>
                    : size == 2 ? pack_as<uint16_t>
                    : size == 4 ? pack_as<uint32_t>
                                : pack_as<Word>;
  for (int element = 0; element < in.count; ++element)
    pack(warp.row(in, 1 + element), data.of(0) + element * size, data.size);
  if (!warp.poison.active()) return;
  data.poison = {};
  for (int element = 0; element < in.count; ++element) {
    const Poison::Row& row = warp.poison[in.operands[1 + element].row];
    for (const int lane : each(row.lanes & lanes)) {
      if ((row.bytes[lane] & low_bits(size)) == 0) continue;
      data.poison[lane] |= (row.bytes[lane] & low_bits(size)) << (element * size);
      data.poisoned |= lane_bit(lane);
      data.origin = row.origin;
    }
  }
}

// Operands: the elements, then the address.
Step load(Warp& warp, const Instruction& in, Lanes lanes) {
  LaneData data(in.count * bytes_of(in.type));
  count_request(warp, in, in.space, in.count, lanes, data.size);
  load_lanes(warp, in, in.count, lanes, data);
  to_registers(warp, in, lanes, data);
  return Step::next;
}

Step load_strong(Warp& warp, const Instruction& in, Lanes lanes) {
  LaneData data(in.count * bytes_of(in.type));
  count_request(warp, in, in.space, in.count, lanes, data.size);
  StrongAccess strong(warp, in);
  for (const int lane : each(lanes)) {
    const Place place =
        locate(warp, in, lane, {in.space, warp.address(in, in.count, lane), data.size, data.size});
    const auto lock = strong.lock(place);
    strong.read(place, lane, place.data, data.size);
    load_lanes(warp, in, in.count, lane_bit(lane), data);
  }
  to_registers(warp, in, lanes, data);
  return strong.finish();
}

// Operands: the address, then the elements.
Step store_weak(Warp& warp, const Instruction& in, Lanes lanes) {
  LaneData data(in.count * bytes_of(in.type));
  from_registers(warp, in, lanes, data);
  count_request(warp, in, in.space, 0, lanes, data.size);
  store_lanes(warp, in, 0, lanes, data);
  return Step::next;
}

Step store_strong(Warp& warp, const Instruction& in, Lanes lanes) {
  LaneData data(in.count * bytes_of(in.type));
  from_registers(warp, in, lanes, data);
  count_request(warp, in, in.space, 0, lanes, data.size);
  StrongAccess strong(warp, in);
  for (const int lane : each(lanes)) {
    const Place place =
        locate(warp, in, lane, {in.space, warp.address(in, 0, lane), data.size, data.size, true});
    const auto lock = strong.lock(place);
    store_lanes(warp, in, 0, lane_bit(lane), data);
    strong.write(place, lane_bit(lane), false);
  }
  return Step::next;
}

// st.bulk. Operands: the address and the size.
Step store_zeros(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const uint32_t bytes = warp.row(in, 1)[lane];
    const Place place =
        locate_shared(warp, in, lane, {in.space, warp.address(in, 0, lane), bytes, 8, true});
    Access access = access_by(warp, in, lane_bit(lane), true);
    store(access, place, std::vector<uint8_t>(bytes + 1).data(), bytes);
  }
  return Step::next;
}

/// Returns whether a cache policy ends the operands.
bool take_access_modifiers(Decoder& d) {
  d.take("mmio");
  d.take_ordering(d.take("volatile") ? Order::relaxed : Order::weak, Scope::device);
  d.in.space = d.take_space();
  d.take_vector();
  d.in.type = d.type();
  d.in.op = Op::transfer;
  const int bytes = d.in.count * bytes_of(d.in.type);
  if (bytes == 0 || bytes > LaneData::max_bytes || (d.in.type == Type::b128 && d.in.count > 1))
    d.refuse("cannot move that type");
  if (bytes > 16) d.require_sm(100);
  return d.take_cache_hints();
}

void decode_load(Decoder& d) {
  d.take("nc");
  d.expect_operands(2 + take_access_modifiers(d));
  if (d.in.type == Type::b128) {
    const uint32_t row = d.row_of(d[0], Type::b128);
    d.output_row(row);
    d.output_row(row + 1);
    d.in.type = Type::b64;
    d.in.count = 2;
  } else {
    d.outputs(d[0], d.in.count);
  }
  d.in.space = d.address(d[1], d.in.space);
  d.emit(d.in.order == Order::weak ? load : load_strong);
}

void decode_store(Decoder& d) {
  d.expect_operands(2 + take_access_modifiers(d));
  d.in.space = d.address(d[0], d.in.space);
  if (d.in.space == Space::param) d.in.space = Space::local;
  if (d.in.type == Type::b128) {
    const uint32_t row = d.row_of(d[1], Type::b128);
    d.input_row(row);
    d.input_row(row + 1);
    d.in.type = Type::b64;
    d.in.count = 2;
  } else {
    d.inputs(d[1], d.in.count, d.in.type);
  }
  d.in.has_effect = d.in.space != Space::local;
  d.emit(d.in.order == Order::weak ? store_weak : store_strong);
}

Step map_to_rank(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const Word rank = static_cast<uint32_t>(warp.row(in, 2)[lane]);
    warp.row(in, 0)[lane] = (warp.row(in, 1)[lane] & ~(Word{0xFF} << rank_shift)) |
                            std::min<Word>(rank, 0xFF) << rank_shift;
  }
  return Step::next;
}

Step is_in_space(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const Word address = warp.row(in, 1)[lane];
    warp.row(in, 0)[lane] =
        (address ^ window_of(in.space)) >> window_shift == 0 &&
        (in.space != Space::shared || (address >> rank_shift & 0xFF) == warp.block->rank);
  }
  return Step::next;
}

}  // namespace

bool decode_memory(Decoder& d) {
  if (d.opcode == "ld" || d.opcode == "ldu") {
    decode_load(d);
  } else if (d.opcode == "st" && d.take("bulk")) {
    d.require_sm(100);
    d.take("weak");
    d.expect_operands(3);
    d.in.space = d.address(d[0], d.take_space());
    d.input(d[1]);
    d.in.has_effect = true;
    d.emit(store_zeros);
  } else if (d.opcode == "st" && !d.has("async")) {
    decode_store(d);
  } else if (d.opcode == "cvta") {
    const bool from_generic = d.take("to");
    d.in.space = d.take_space();
    d.in.type = d.type({Type::u32, Type::u64});
    d.simple(1);
    if (d.in.space == Space::param && !from_generic && d.space_of(d[1]) == Space::local)
      d.in.space = Space::local;
    d.emit(d.in.space == Space::global ? move_register
           : from_generic              ? lanewise([](Arguments x) { return x.a & low_bits(32); })
                                       : lanewise([](Arguments x) {
                              return window_of(x.in.space) | (x.a & low_bits(32));
                                         }));
  } else if (d.opcode == "isspacep") {
    d.in.space = d.take_space();
    d.simple(1);
    d.emit(is_in_space);
  } else if (d.opcode == "mapa" || d.opcode == "getctarank") {
    d.require_sm(90);
    d.take_space();
    d.in.type = d.type({Type::u32, Type::u64});
    d.simple(d.opcode == "mapa" ? 2 : 1);
    d.emit(d.opcode == "mapa" ? map_to_rank
                              : lanewise([](Arguments x) { return x.a >> rank_shift & 0xFF; }));
  } else if (d.opcode == "prefetch" || d.opcode == "prefetchu" || d.opcode == "applypriority" ||
             d.opcode == "discard") {
    d.take_one_of({"L1", "L2", "tensormap"});
    d.take_cache_hints();
    d.address(d[0], d.take_space());
    d.emit(do_nothing);
  } else if (d.opcode == "createpolicy") {  // A policy only steers caches, so any value will do.
    d.require_one_of({"fractional", "range", "cvt"});
    d.take_one_of({"global", "L2"});
    for (int i = 0; i < 2; ++i)
      d.take_one_of(
          {"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
    d.type({Type::b64});
    d.output(d[0]);
    d.constant(0);
    d.emit(move_register);
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::sim
