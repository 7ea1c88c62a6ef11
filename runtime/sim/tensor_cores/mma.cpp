// mma.sync: dense, sparse and block-scaled.
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/ptx/decoder.h"
#include "runtime/sim/tensor_cores/product.h"

namespace kiln::sim {
namespace {

constexpr int columns = 8;

enum Kind : uint8_t { f8f6f4, mxf8f6f4, mxf4, mxf4nvf4 };

// Operands from `first` on: for A and then B, the scales, a byte's index and a thread's; then how
// many scales a row has, and their type.
void apply_scales(Warp& warp, const Instruction& in, int first, MatrixA& a, MatrixB& b) {
  const auto operand = [&](int index, int lane = 0) { return warp.row(in, first + index)[lane]; };
  const int count = operand(6), depth = in.target;
  const auto scale = [&](int data, int lane, int k) -> float {
    const int byte = (operand(data + 1) + k * count / depth) % 4;
    return to_double(static_cast<Type>(operand(7)), operand(data, lane) >> (8 * byte));
  };
  for (int k = 0; k < depth; ++k) {
    for (int m = 0; m < product_rows; ++m)
      a.at[m][k] *= scale(0, 4 * (m % 8) + 2 * (operand(2) % 2) + m / 8, k);
    for (int n = 0; n < columns; ++n) b[k * columns + n] *= scale(3, 4 * n + operand(5) % 4, k);
  }
}

/// Other libraries free a stage once an MMA has consumed what the whole warp loaded from it.
void meet_for_mma(Warp& warp) {
  if (!warp.launch->options.strict) warp.synchronize(all_lanes);
}

// Operands: D, A (`count` registers), B (`flags` registers), C, for sparse A the metadata, and any
// scales. `target` is K, and `mode` is 1 + the selector of a sparse A.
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
  for (int r = 0; r < in.flags; ++r) {
    for (int lane = 0; lane < warp_size; ++lane) {
      float values[8];
      const int per_register =
          decode_register(in.second_type, in.widened, warp.row(in, first_b + r)[lane], values);
      for (int j = 0; j < per_register; ++j)
        b[(per_register * (lane % 4 + 4 * r) + j) * columns + lane / 4] = values[j];
    }
    if (!warp.poison.active()) continue;
    const Poison::Row& bad = warp.poison[in.operands[first_b + r].row];
    for (const int lane : each(bad.lanes)) {
      poison.columns[lane / 4] = poison.any = true;
      poison.origin = bad.origin;
    }
  }
  const int first_scale = first_c + in.outputs + (in.mode != 0);
  if (first_scale < in.outputs + in.inputs) apply_scales(warp, in, first_scale, a, b);
  multiply(a, b, in.target, columns, product);
  accumulate(warp, in, product, first_c, poison);
  return Step::next;
}

/// A product that takes whole registers of A and B, `depth` of them along K, in order.
template <typename MultiplyAdd>
Step multiply_registers(Warp& warp, const Instruction& in, int depth, MultiplyAdd multiply_add) {
  meet_for_mma(warp);
  const int first_b = in.outputs + in.count, first_c = first_b + in.flags, halves = in.outputs / 2;
  std::array<std::array<Word, warp_size>, 4> results;
  for (int i = 0; i < in.outputs; ++i)
    for (int lane = 0; lane < warp_size; ++lane) {
      const int row = lane / 4, column = 2 * (lane % 4) + i % 2;
      Word sum = warp.row(in, first_c + i)[lane];
      for (int k = 0; k < depth; ++k)
        sum = multiply_add(warp.row(in, in.outputs + k / 4 * halves + i / 2)[4 * row + k % 4],
                           warp.row(in, first_b + k / 4)[4 * column + k % 4], sum);
      results[i][lane] = sum;
    }
  for (int i = 0; i < in.outputs; ++i)
    std::copy(results[i].begin(), results[i].end(), warp.row(in, i));
  return Step::next;
}

Step multiply_doubles(Warp& warp, const Instruction& in, Lanes) {
  return multiply_registers(warp, in, static_cast<int>(in.target), [&](Word a, Word b, Word sum) {
    return std::bit_cast<Word>(fused_doubles(as_double(a), as_double(b), as_double(sum), in.round));
  });
}

// `mode` is 1 for and, and 0 for xor.
Step count_common_bits(Warp& warp, const Instruction& in, Lanes) {
  const int depth = static_cast<int>(in.target) / 32;
  return multiply_registers(warp, in, depth, [&](uint32_t a, uint32_t b, Word sum) {
    return sum + std::popcount(in.mode != 0 ? a & b : a ^ b);
  });
}

/// Takes the modifiers of a block-scaled form, and adds its operands from `first` on.
void decode_scales(Decoder& d, int kind, size_t first) {
  d.require("block_scale");
  const int vector = d.take_one_of({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"});
  const Type type = d.type({Type::ue8m0, Type::ue4m3});
  const int count = vector >= 0 ? 1 << vector : kind == mxf8f6f4 ? 1 : 2;
  if ((count == 1) != (kind == mxf8f6f4) || (count == 4 && kind != mxf4nvf4) ||
      (type == Type::ue4m3 && count != 4))
    d.refuse("there are no such scales for this kind");
  for (const size_t operand : {first, first + 2}) {
    d.input(d[operand]);
    d.inputs(d[operand + 1], 2);
  }
  d.constant(count);
  d.constant(static_cast<Word>(type));
}

}  // namespace

bool decode_mma(Decoder& d) {
  if (d.opcode != "mma") return false;
  Instruction& in = d.in;
  const bool sparse = d.take_one_of({"sp", "sp::ordered_metadata"}) >= 0;
  const int kind =
      d.take_one_of({"kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"});
  const auto [m, n, k] = d.shape();
  for (const char* word : {"sync", "aligned", "row", "col"}) d.require(word);
  in.meeting = Meeting::whole;
  in.saturate = d.take("satfinite");
  in.type = d.type({Type::f16, Type::f32, Type::f64, Type::s32});
  for (Type* type : {&in.source_type, &in.second_type})
    *type = kind < 0 ? d.type({Type::f16, Type::bf16, Type::tf32, Type::f64, Type::e4m3, Type::e5m2,
                               Type::s8, Type::u8, Type::s4, Type::u4, Type::b1})
            : kind <= mxf8f6f4
                ? d.type({Type::e4m3, Type::e5m2, Type::e3m2, Type::e2m3, Type::e2m1})
                : d.type({Type::e2m1});
  d.type({in.type});
  in.widened = kind == f8f6f4 || kind == mxf8f6f4;
  const bool doubles = in.type == Type::f64;
  const int bits = in.widened ? 8 : bits_of(in.source_type), per_register = doubles ? 1 : 32 / bits;
  const int steps = k / (4 * per_register * (sparse ? 2 : 1));  // Registers of A for 8 rows.
  if (n != columns || (!in.widened && bits != bits_of(in.second_type)) || doubles != (bits == 64) ||
      is_float(in.type) != is_float(in.source_type) ||
      k != steps * 4 * per_register * (sparse ? 2 : 1) ||
      !(m == 16 ? steps == 2 || (steps == 1 && kind < 0) || (doubles && steps == 4)
                : m == 8 && steps == 1 && !sparse && (doubles || in.type == Type::s32)) ||
      (sparse && (doubles || bits == 1)))
    d.refuse("the simulator has no such shape for these types");
  const bool is_turings =
      steps == 1 && !sparse && !doubles && (m == 8 || in.source_type == Type::f16);
  d.require_sm(doubles && m == 16               ? 90
               : bits == 8 && is_float(in.type) ? 89
               : is_turings                     ? 75
                                                : 80);
  if (kind >= 0) d.require_specific({120});
  if (doubles) d.take_rounding();

  in.target = k;
  in.count = steps * m / 8;
  in.flags = steps * (sparse ? 2 : 1);
  const size_t accumulators = m / (in.type == Type::f16 ? 8 : 4), unscaled = sparse ? 6 : 4;
  d.expect_operands(unscaled + (kind >= mxf8f6f4 ? 4 : 0));
  d.outputs(d[0], accumulators);
  d.inputs(d[1], in.count, in.source_type);
  d.inputs(d[2], in.flags, in.second_type);
  d.inputs(d[3], accumulators, in.type);
  if (sparse) {
    d.input(d[4]);
    in.mode = 1 + (d.immediate(d[5]) & 3);
  }
  if (kind >= mxf8f6f4) decode_scales(d, kind, unscaled);
  if (bits == 1) {
    in.mode = d.require_one_of({"xor", "and"});
    d.require("popc");
  }
  in.op = doubles || bits == 1 ? Op::compute : Op::transfer;
  d.emit(doubles ? multiply_doubles : bits == 1 ? count_common_bits : multiply_accumulate);
  return true;
}

}  // namespace kiln::sim
