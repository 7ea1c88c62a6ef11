#include "runtime/sim/tensor_cores/shared_matrix.h"

#include <cstring>

namespace kiln::sim {

SharedMatrix::SharedMatrix(Block& block, Word descriptor, Type type, bool transposed, bool padded)
    : block_(block),
      start_((descriptor & 0x3FFF) << 4),
      leading_((descriptor >> 16 & 0x3FFF) << 4),
      stride_((descriptor >> 32 & 0x3FFF) << 4),
      base_((descriptor >> 49 & 7) << 7),
      swizzle_(descriptor >> 62 == 0 ? 0 : 256 >> (descriptor >> 62)),
      type_(type),
      bits_(padded ? 8 : bits_of(type)),
      transposed_(transposed),
      padded_(padded) {}

Place SharedMatrix::chunk(const Instruction& in, Warp& warp, uint32_t row, uint32_t k) const {
  const uint32_t width = swizzle_, byte = (transposed_ ? row : k) * bits_ / 8;
  uint32_t offset = 0;
  if (!transposed_)
    offset = row / 8 * stride_ +
             (width != 0 ? row % 8 * width + byte : row % 8 * 16 + byte / 16 * leading_);
  else if (width == 0)
    offset = byte / 16 * stride_ + k / 8 * leading_ + k % 8 * 16;
  else
    offset = (byte >> std::countr_zero(width)) * leading_ + (byte & (width - 1)) + k / 8 * stride_ +
             k % 8 * width;
  offset = (swizzled(start_ + offset - base_, width) + base_) & low_bits(18);
  if (block_.holds(offset, chunk_bytes))
    return {block_.memory + offset, block_.shadow.get(), &block_};
  return locate(warp, in, 0,
                {Space::cluster, block_.rank << rank_shift | offset, chunk_bytes, chunk_bytes});
}

template <class Spoil>
void SharedMatrix::read(const Instruction& in, Access& access, int first, int rows, int depth,
                        float* out, int row_step, int depth_step, Spoil spoil) const {
  const int per_chunk = chunk_bytes * 8 / bits_, along = transposed_ ? row_step : depth_step;
  const int bits = !padded_ ? bits_ : type_ == Type::e2m1 ? 4 : 6, used = per_chunk * bits / 8;
  for (int x = 0; x < rows; x += transposed_ ? per_chunk : 1)
    for (int k = 0; k < depth; k += transposed_ ? 1 : per_chunk) {
      const Place place = chunk(in, *access.warp, first + x, k);
      const uint8_t* bytes = place.data;
      uint8_t widened[chunk_bytes];
      if (bits == 6) {
        unsigned __int128 packed = 0;
        std::memcpy(&packed, bytes, used);
        for (uint32_t i = 0; i < chunk_bytes; ++i) widened[i] = packed >> (6 * i) & 63;
        bytes = widened;
      }
      float values[2 * chunk_bytes];
      decode_elements(type_, bytes, per_chunk, values);
      const int count = transposed_ ? std::min(per_chunk, rows - x) : per_chunk;
      for (int i = 0; i < count; ++i) out[x * row_step + k * depth_step + i * along] = values[i];
      if (touch(access, place, used)) continue;
      for (int i = 0; i < count; ++i)
        if (!place.shadow->is_defined(place.data + i * bits / 8))
          spoil(transposed_ ? x + i : x, origin_of(access, place, used));
    }
}

void SharedMatrix::read_a(const Instruction& in, Access& access, int first, int depth, MatrixA& a,
                          ProductPoison& poison) const {
  read(in, access, first, product_rows, depth, a.at[0].data(), max_product_depth, 1,
       [&](int m, const Origin& origin) {
         poison.rows |= 1U << m;
         poison.any = true;
         poison.origin = origin;
       });
}

void SharedMatrix::read_b(const Instruction& in, Access& access, int first, int rows, int columns,
                          int depth, MatrixB& b, ProductPoison& poison) const {
  read(in, access, 0, rows, depth, &b[first], 1, columns, [&](int n, const Origin& origin) {
    poison.columns[first + n] = poison.any = true;
    poison.origin = origin;
  });
}

}  // namespace kiln::sim
