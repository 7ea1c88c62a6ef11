// ldmatrix, stmatrix, movmatrix and mma.sync.
#include <cmath>
#include <cstring>

#include "kiln/runtime/sim/decoder.h"
#include "kiln/runtime/sim/memory.h"
#include "kiln/runtime/sim/numbers.h"
#include "kiln/runtime/sim/product.h"

namespace kiln::sim {
namespace {

constexpr uint32_t row_bytes = 16;

/// Where half `j` of a lane's register for a matrix lies: which lane gave the row, and the byte.
std::pair<int, int> slot_of(const Instruction& in, int matrix, int lane, int j) {
  const int row = lane / 4, column = 2 * (lane % 4) + j;
  return in.mode == 0 ? std::pair{8 * matrix + row, 2 * column}
                      : std::pair{8 * matrix + column, 2 * row};
}

// Operands: the matrices, then the address.
Step load_matrices(Warp& warp, const Instruction& in, Lanes) {
  LaneData data(row_bytes);
  load_lanes(warp, in, in.count, low_bits(8 * in.count), data);
  if (data.poisoned != 0) warp.poison.activate(warp.launch->program.rows + 1);
  if (warp.poison.active()) clear_poison(warp, in, all_lanes);
  for (int matrix = 0; matrix < in.count; ++matrix) {
    Word* out = warp.row(in, matrix);
    for (int lane = 0; lane < warp_size; ++lane) {
      uint16_t halves[2];
      uint8_t poison = 0;
      for (const int j : {0, 1}) {
        const auto [source, byte] = slot_of(in, matrix, lane, j);
        std::memcpy(&halves[j], data.of(source) + byte, 2);
        if (data.poisoned & lane_bit(source))
          poison |= (data.poison[source] >> byte & 3) << (2 * j);
      }
      out[lane] = halves[0] | Word{halves[1]} << 16;
      if (poison == 0) continue;
      warp.poison[in.operands[matrix].row].set(lane, poison);
      warp.poison[in.operands[matrix].row].origin = data.origin;
    }
  }
  return Step::next;
}

// Operands: the address, then the matrices.
Step store_matrices(Warp& warp, const Instruction& in, Lanes) {
  LaneData data(row_bytes);
  data.poison = {};
  for (int matrix = 0; matrix < in.count; ++matrix) {
    const Word* values = warp.row(in, 1 + matrix);
    const Poison::Row* bad =
        warp.poison.active() ? &warp.poison[in.operands[1 + matrix].row] : nullptr;
    for (int lane = 0; lane < warp_size; ++lane)
      for (const int j : {0, 1}) {
        const auto [target, byte] = slot_of(in, matrix, lane, j);
        const uint16_t half = values[lane] >> (16 * j);
        std::memcpy(data.of(target) + byte, &half, 2);
        if (bad == nullptr || (bad->bytes[lane] >> (2 * j) & 3) == 0) continue;
        data.poison[target] |= 3U << byte;
        data.poisoned |= lane_bit(target);
        data.origin = bad->origin;
      }
  }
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

/// Other libraries free a stage once an MMA has consumed what the whole warp loaded from it.
void meet_for_mma(Warp& warp) {
  if (!warp.launch->options.strict) warp.synchronize(all_lanes);
}

// Operands: D, A (`count` registers), B (`flags` registers), C, and for sparse A the metadata.
// `target` is K, and `mode` is 1 + the selector of a sparse A.
Step multiply_accumulate(Warp& warp, const Instruction& in, Lanes) {
  meet_for_mma(warp);
  const int first_b = in.outputs + in.count, first_c = first_b + in.flags;
  MatrixA a;
  MatrixB b;
  MatrixD product;
  ProductPoison poison;
  read_a_fragment(warp, in, in.outputs, in.count, a, poison);
  if (in.mode != 0)
    expand_sparse(warp, in, warp.row(in, first_c + in.outputs), in.mode - 1, in.target, a);
  const int per_register = 32 / bits_of(in.second_type);
  for (int r = 0; r < in.flags; ++r) {
    for (int lane = 0; lane < warp_size; ++lane) {
      float values[8];
      decode_elements(in.second_type,
                      reinterpret_cast<const uint8_t*>(&warp.row(in, first_b + r)[lane]),
                      per_register, values);
      for (int j = 0; j < per_register; ++j)
        b[(per_register * (lane % 4 + 4 * r) + j) * 8 + lane / 4] = values[j];
    }
    if (!warp.poison.active()) continue;
    const Poison::Row& bad = warp.poison[in.operands[first_b + r].row];
    for (const int lane : each(bad.lanes)) {
      poison.columns[lane / 4] = poison.any = true;
      poison.origin = bad.origin;
    }
  }
  multiply(a, b, in.target, 8, product);
  accumulate(warp, in, product, first_c, poison);
  return Step::next;
}

Step multiply_doubles(Warp& warp, const Instruction& in, Lanes) {
  meet_for_mma(warp);
  const int first_b = in.outputs + in.count, first_c = first_b + in.flags, halves = in.outputs / 2;
  std::array<std::array<Word, warp_size>, 4> results;
  for (int i = 0; i < in.outputs; ++i)
    for (int lane = 0; lane < warp_size; ++lane) {
      const int row = lane / 4, column = 2 * (lane % 4) + i % 2;
      double sum = as_double(warp.row(in, first_c + i)[lane]);
      for (int k = 0; k < static_cast<int>(in.target); ++k)
        sum =
            std::fma(as_double(warp.row(in, in.outputs + k / 4 * halves + i / 2)[4 * row + k % 4]),
                     as_double(warp.row(in, first_b + k / 4)[4 * column + k % 4]), sum);
      results[i][lane] = std::bit_cast<Word>(sum);
    }
  for (int i = 0; i < in.outputs; ++i)
    std::copy(results[i].begin(), results[i].end(), warp.row(in, i));
  return Step::next;
}

void decode_mma(Decoder& d) {
  Instruction& in = d.in;
  const bool sparse = d.take_one_of({"sp", "sp::ordered_metadata"}) >= 0;
  const auto [m, n, k] = d.shape();
  d.require("row");
  d.require("col");
  in.saturate = d.take("satfinite");
  in.type = d.type({Type::f16, Type::f32, Type::f64, Type::s32});
  const std::initializer_list<Type> inputs = {Type::f16,  Type::bf16, Type::tf32, Type::f64,
                                              Type::e4m3, Type::e5m2, Type::s8,   Type::u8,
                                              Type::s4,   Type::u4};
  in.source_type = d.type(inputs);
  in.second_type = d.type(inputs);
  d.type({in.type});
  const bool doubles = in.type == Type::f64;
  const int bits = bits_of(in.source_type), per_register = doubles ? 1 : 32 / bits;
  const int steps = k / (4 * per_register * (sparse ? 2 : 1));  // Registers of A for 8 rows.
  const bool fp8 = bits == 8 && is_float(in.source_type);
  if (n != 8 || bits != bits_of(in.second_type) || doubles != (bits == 64) ||
      is_float(in.type) != is_float(in.source_type) ||
      k != steps * 4 * per_register * (sparse ? 2 : 1) ||
      !(m == 16 ? steps == 1 || steps == 2 || (doubles && steps == 4)
                : m == 8 && steps == 1 && !sparse && (doubles || in.type == Type::s32)) ||
      (sparse && (doubles || bits == 4)))
    d.refuse("the simulator has no such shape for these types");
  d.require_sm(doubles && m == 16 ? 90 : fp8 ? 89 : 80);
  if (doubles) d.take("rn");

  in.target = k;
  in.count = steps * m / 8;
  in.flags = steps * (sparse ? 2 : 1);
  const size_t accumulators = m / (in.type == Type::f16 ? 8 : 4);
  d.expect_operands(sparse ? 6 : 4);
  d.outputs(d[0], accumulators);
  d.inputs(d[1], in.count, in.source_type);
  d.inputs(d[2], in.flags, in.second_type);
  d.inputs(d[3], accumulators, in.type);
  if (sparse) {
    d.input(d[4]);
    in.mode = 1 + (d.immediate(d[5]) & 3);
  }
  in.op = doubles ? Op::compute : Op::transfer;
  d.emit(doubles ? multiply_doubles : multiply_accumulate);
}

void decode_matrix_transfer(Decoder& d) {
  Instruction& in = d.in;
  d.require("m8n8");
  d.type({Type::b16});
  in.mode = d.take("trans");
  d.expect_operands(2);
  if (d.opcode == "movmatrix") {
    d.simple(1);
    return d.emit(transpose_matrix);
  }
  in.count = 1 << d.require_one_of({"x1", "x2", "x4"});
  in.op = Op::transfer;
  const Space space = d.take_space();
  if (d.opcode == "ldmatrix") {
    d.outputs(d[0], in.count);
    in.space = d.address(d[1], space);
    return d.emit(load_matrices);
  }
  d.require_sm(90);
  in.space = d.address(d[0], space);
  d.inputs(d[1], in.count);
  in.has_effect = true;
  d.emit(store_matrices);
}

}  // namespace

bool decode_matrix(Decoder& d) {
  if (d.opcode != "mma" && d.opcode != "ldmatrix" && d.opcode != "stmatrix" &&
      d.opcode != "movmatrix")
    return false;
  d.require("sync");
  d.require("aligned");
  d.in.meeting = Meeting::whole;
  if (d.opcode == "mma")
    decode_mma(d);
  else
    decode_matrix_transfer(d);
  return true;
}

}  // namespace kiln::sim
