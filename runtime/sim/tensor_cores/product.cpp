#include "runtime/sim/tensor_cores/product.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/instructions/numbers.h"

namespace kiln::sim {
namespace {

template <class T, class Decode>
void decode_as(const uint8_t* bytes, int count, float* out, Decode decode) {
  for (int i = 0; i < count; ++i) {
    T bits;
    std::memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
    out[i] = decode(bits);
  }
}

using Values = std::array<float, 256>;

/// For a float of up to 8 bits.
const Values& values_of(Type type) {
  constexpr int first = static_cast<int>(Type::e2m1), last = static_cast<int>(Type::e5m2);
  static const auto tables = [] {
    std::array<Values, last - first + 1> all{};
    for (int i = first; i <= last; ++i)
      for (Word bits = 0; bits < 256; ++bits)
        all[i - first][bits] = to_double(static_cast<Type>(i), bits);
    return all;
  }();
  return tables[static_cast<int>(type) - first];
}

/// The row of the result in an accumulator's element `i`, and its column.
int row_of(int lane, int i) { return lane / 4 + 8 * (i / 2 % 2); }
int column_of(int lane, int i) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

void spread_product_poison(Warp& warp, const Instruction& in, int addend,
                           const ProductPoison& poison) {
  if (poison.any) warp.poison.activate(warp.launch->program.rows + 1);
  if (!warp.poison.active()) return;
  const int per_register = in.type == Type::f16 ? 2 : 1;
  for (int r = 0; r < in.outputs; ++r) {
    Poison::Row row = addend >= 0 ? warp.poison[in.operands[addend + r].row] : Poison::Row{};
    if (poison.any && row.lanes == 0) row.origin = poison.origin;
    for (int lane = 0; lane < warp_size && poison.any; ++lane)
      for (int j = 0; j < per_register; ++j) {
        const int i = r * per_register + j;
        if ((poison.rows >> row_of(lane, i) & 1) || poison.columns[column_of(lane, i)])
          row.set(lane, row.bytes[lane] | (per_register == 2 ? 3 << (2 * j) : 0xFF));
      }
    warp.poison[in.operands[r].row] = row;
  }
}

}  // namespace

void decode_elements(Type type, const uint8_t* bytes, int count, float* out) {
  switch (type) {
    case Type::bf16:
      return decode_as<uint16_t>(bytes, count, out, [](Word bits) { return as_float(bits << 16); });
    case Type::f16:
      return decode_as<uint16_t>(bytes, count, out, [](Word bits) { return half_to_float(bits); });
    case Type::tf32:
      return decode_as<uint32_t>(bytes, count, out,
                                 [](Word bits) { return as_float(bits & ~low_bits(13)); });
    case Type::s8: return decode_as<int8_t>(bytes, count, out, [](int8_t value) { return value; });
    case Type::u8:
      return decode_as<uint8_t>(bytes, count, out, [](uint8_t value) { return value; });
    case Type::s4:
    case Type::u4:
      for (int i = 0; i < count; ++i)
        out[i] = static_cast<int>(extend(type, bytes[i / 2] >> (i % 2 * 4)));
      return;
    case Type::e2m1: {
      const Values& values = values_of(type);
      for (int i = 0; i < count; ++i) out[i] = values[bytes[i / 2] >> (i % 2 * 4) & 15];
      return;
    }
    default:
      return decode_as<uint8_t>(bytes, count, out,
                                [&values = values_of(type)](Word bits) { return values[bits]; });
  }
}

int decode_register(Type type, bool widened, Word bits, float* out) {
  if (widened && type == Type::e2m1) {  // It lies in the middle of its byte, like an e2m3.
    type = Type::e2m3;
    bits &= 0x3C3C3C3C;
  }
  const int count = 32 / bits_of(type);
  decode_elements(type, reinterpret_cast<const uint8_t*>(&bits), count, out);
  return count;
}

void read_a_fragment(Warp& warp, const Instruction& in, int first, int count, MatrixA& a,
                     ProductPoison& poison) {
  const int per_register = in.widened ? 4 : 32 / bits_of(in.source_type);
  if (count == 1) a = {};  // The shapes with 8 rows.
  for (int r = 0; r < count; ++r) {
    const Word* row = warp.row(in, first + r);
    for (int lane = 0; lane < warp_size; ++lane)
      decode_register(
          in.source_type, in.widened, row[lane],
          &a.at[lane / 4 + 8 * (r % 2)][size_t{1} * per_register * (lane % 4 + 4 * (r / 2))]);
    if (!warp.poison.active()) continue;
    const Poison::Row& bad = warp.poison[in.operands[first + r].row];
    for (const int lane : each(bad.lanes)) {
      poison.rows |= 1U << (lane / 4 + 8 * (r % 2));
      poison.origin = bad.origin;
      poison.any = true;
    }
  }
}

void expand_sparse(Warp& warp, const Instruction& in, const Word* metadata, int selector, int depth,
                   MatrixA& a) {
  // A nibble describes a chunk: two units kept of four, or for tf32 one of two. 4-bit elements go
  // in pairs.
  const int bits = in.widened ? 8 : bits_of(in.source_type), unit = bits == 4 ? 2 : 1;
  const bool single = bits == 32, narrow = bits <= 8;
  const int chunks = depth / (single ? 2 : 4 * unit);
  for (int m = 0; m < product_rows; ++m) {
    const auto kept = std::exchange(a.at[m], {});
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int thread =
          narrow ? 2 * (selector + chunk / 8) + m / 8 : selector * (chunks / 4) + chunk / 4;
      const int lane = 4 * (m % 8) + thread % 4;
      const int nibble =
          metadata[lane] >> (narrow ? 4 * (chunk % 8) : 16 * (m / 8) + 4 * (chunk % 4)) & 15;
      const int first = nibble & 3, second = nibble >> 2;
      if (single ? nibble != 4 && nibble != 14 : first == second)
        refuse_step(warp, in, lane, cat("sparsity metadata holds the invalid nibble ", nibble));
      if (single) {
        a.at[m][2 * chunk + first / 2] = kept[chunk];
      } else {
        std::copy_n(&kept[2 * chunk * unit], unit, &a.at[m][(4 * chunk + first) * unit]);
        std::copy_n(&kept[(2 * chunk + 1) * unit], unit, &a.at[m][(4 * chunk + second) * unit]);
      }
    }
  }
}

void multiply(const MatrixA& a, const MatrixB& b, int depth, int columns, MatrixD& product) {
  constexpr int tile = 8;  // The sums of a tile stay in the host's registers.
  for (int n = 0; n < columns; n += tile)
    for (int m = 0; m < product_rows; m += tile) {
      float sums[tile][tile] = {};
      for (int k = 0; k < depth; ++k)
        for (int i = 0; i < tile; ++i)
          for (int j = 0; j < tile; ++j)
            sums[i][j] = std::fma(a.at[m + i][k], b[k * columns + n + j], sums[i][j]);
      for (int i = 0; i < tile; ++i) std::copy_n(sums[i], tile, &product[m + i][n]);
    }
}

void accumulate(Warp& warp, const Instruction& in, const MatrixD& product, int addend,
                const ProductPoison& poison) {
  static constexpr std::array<Word, warp_size> zeros{};
  spread_product_poison(warp, in, addend, poison);
  for (int r = 0; r < in.outputs; ++r) {
    const Word* c = addend >= 0 ? warp.row(in, addend + r) : zeros.data();
    Word* d = warp.row(in, r);
    const auto term = [&](int lane, int i) { return product[row_of(lane, i)][column_of(lane, i)]; };
    if (in.type == Type::f32) {
      for (int lane = 0; lane < warp_size; ++lane)
        d[lane] = from_float(as_float(c[lane]) + term(lane, r));
    } else if (in.type == Type::s32) {
      for (int lane = 0; lane < warp_size; ++lane) {
        const int64_t sum = sign_extend(c[lane], 32) + static_cast<int64_t>(term(lane, r));
        d[lane] = in.saturate ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
      }
    } else {
      const auto half = [&](int lane, int j) {
        return from_double(Type::f16,
                           double{half_to_float(c[lane] >> (16 * j))} + term(lane, 2 * r + j));
      };
      for (int lane = 0; lane < warp_size; ++lane) d[lane] = half(lane, 0) | half(lane, 1) << 16;
    }
  }
}

}  // namespace kiln::sim
