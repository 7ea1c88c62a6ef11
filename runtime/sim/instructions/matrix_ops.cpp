// ldmatrix, stmatrix and movmatrix.
#include <cstring>

#include "runtime/sim/checks/traffic.h"
#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

constexpr uint32_t row_bytes = 16;

enum Form : uint8_t { plain, transposed, bytes_16x16, bytes_16x8 };

/// Where a byte of a lane's register `index` lies in `LaneData`, whose row r lane r addresses.
template <Form form>
int slot_of(int index, int lane, int byte) {
  const int g = lane / 4, t = lane % 4;
  switch (form) {
    case plain: return (8 * index + g) * row_bytes + 4 * t + byte;
    case transposed: return (8 * index + 2 * t + byte / 2) * row_bytes + 2 * g + byte % 2;
    case bytes_16x16: return (index / 2 * 16 + 4 * t + byte) * row_bytes + g + index % 2 * 8;
    default: return (8 * index + 2 * t + byte % 2) * row_bytes + g + byte / 2 * 8;
  }
}

/// Gives a byte to each of a row's 16 elements of `bits` bits, which padding follows.
void widen_rows(LaneData& data, int rows, int bits) {
  for (int row = 0; row < rows; ++row) {
    unsigned __int128 packed = 0;
    std::memcpy(&packed, data.of(row), row_bytes);
    for (uint32_t i = 0; i < row_bytes; ++i)
      data.of(row)[i] = packed >> (bits * i) & low_bits(bits);
    if (!(data.poisoned & lane_bit(row))) continue;
    data.poison[row] = data.poison[row] & low_bits(2 * bits) ? low_bits(row_bytes) : 0;
    if (data.poison[row] == 0) data.poisoned &= ~lane_bit(row);
  }
}

// Operands: the registers, then the address. `target` is the width of packed elements, or 0.
template <Form form>
Step load_matrices(Warp& warp, const Instruction& in, Lanes) {
  LaneData data(row_bytes);
  count_request(warp, in, in.space, in.count, low_bits(8 * in.count), row_bytes);
  load_lanes(warp, in, in.count, low_bits(8 * in.count), data);
  if (in.target != 0) widen_rows(data, 8 * in.count, in.target);
  for (int index = 0; index < in.count; ++index) {
    Word* out = warp.row(in, index);
    for (int lane = 0; lane < warp_size; ++lane) {
      uint32_t value = 0;
      for (int byte = 0; byte < 4; ++byte)
        value |= uint32_t{data.bytes[slot_of<form>(index, lane, byte)]} << (8 * byte);
      out[lane] = value;
    }
  }
  if (warp.poison.active()) clear_poison(warp, in, all_lanes);
  if (data.poisoned == 0) return Step::next;
  warp.poison.activate(warp.launch->program.rows + 1);
  for (int index = 0; index < in.count; ++index) {
    Poison::Row& row = warp.poison[in.operands[index].row];
    row.origin = data.origin;
    for (int lane = 0; lane < warp_size; ++lane)
      for (int byte = 0; byte < 4; ++byte) {
        const int slot = slot_of<form>(index, lane, byte), source = slot / row_bytes;
        if ((data.poisoned & lane_bit(source)) && (data.poison[source] >> slot % row_bytes & 1))
          row.set(lane, row.bytes[lane] | 1 << byte);
      }
  }
  return Step::next;
}

// Operands: the address, then the registers.
template <Form form>
Step store_matrices(Warp& warp, const Instruction& in, Lanes) {
  LaneData data(row_bytes);
  data.poison = {};
  for (int index = 0; index < in.count; ++index) {
    const Word* values = warp.row(in, 1 + index);
    for (int lane = 0; lane < warp_size; ++lane)
      for (int byte = 0; byte < 4; ++byte)
        data.bytes[slot_of<form>(index, lane, byte)] = values[lane] >> (8 * byte);
    if (!warp.poison.active()) continue;
    const Poison::Row& bad = warp.poison[in.operands[1 + index].row];
    for (const int lane : each(bad.lanes))
      for (const int byte : each(bad.bytes[lane] & 15)) {
        const int slot = slot_of<form>(index, lane, byte);
        data.poison[slot / row_bytes] |= 1U << slot % row_bytes;
        data.poisoned |= lane_bit(slot / row_bytes);
        data.origin = bad.origin;
      }
  }
  count_request(warp, in, in.space, 0, low_bits(8 * in.count), row_bytes);
  store_lanes(warp, in, 0, low_bits(8 * in.count), data);
  return Step::next;
}

Step transpose_matrix(Warp& warp, const Instruction& in, Lanes) {
  std::array<Word, warp_size> result{};
  for (int lane = 0; lane < warp_size; ++lane)
    for (const int j : {0, 1}) {
      const int row = 2 * (lane % 4) + j, column = lane / 4;
      result[lane] |= (warp.row(in, 1)[4 * row + column / 2] >> (column % 2 * 16) & 0xFFFF)
                      << (16 * j);
    }
  std::copy(result.begin(), result.end(), warp.row(in, 0));
  return Step::next;
}

}  // namespace

bool decode_matrix(Decoder& d) {
  if (d.opcode != "ldmatrix" && d.opcode != "stmatrix" && d.opcode != "movmatrix") return false;
  Instruction& in = d.in;
  d.require("sync");
  d.require("aligned");
  d.expect_operands(2);
  in.meeting = Meeting::whole;
  const bool loads = d.opcode == "ldmatrix", transposes = d.take("trans");
  enum { m8n8, m16n16, m8n16 };
  const int shape =
      loads ? d.require_one_of({"m8n8", "m16n16", "m8n16"}) : d.require_one_of({"m8n8", "m16n8"});
  if (shape != m8n8) d.require_specific({100, 103, 120});
  if (shape != m8n8 && transposes != (shape != m8n16)) d.refuse("there is no such form");
  if (loads && shape != m8n8 && d.take("b8x16"))
    in.target = 4 + 2 * d.require_one_of({"b4x16_p64", "b6x16_p32"});
  else
    d.type({shape == m8n8 ? Type::b16 : Type::b8});
  if (d.opcode == "movmatrix") {
    d.simple(1);
    d.emit(transpose_matrix);
    return true;
  }
  in.count = (loads && shape == m16n16 ? 2 : 1) << d.require_one_of({"x1", "x2", "x4"});
  if (in.count > 4) d.refuse("there is no such form");
  in.op = Op::transfer;
  const Space space = d.take_space();
  if (loads) {
    d.outputs(d[0], in.count);
    in.space = d.address(d[1], space);
    d.emit(shape == m16n16 ? load_matrices<bytes_16x16>
           : transposes    ? load_matrices<transposed>
                           : load_matrices<plain>);
    return true;
  }
  d.require_sm(90);
  in.space = d.address(d[0], space);
  d.inputs(d[1], in.count);
  in.has_effect = true;
  d.emit(shape != m8n8 ? store_matrices<bytes_16x8>
         : transposes  ? store_matrices<transposed>
                       : store_matrices<plain>);
  return true;
}

}  // namespace kiln::sim
