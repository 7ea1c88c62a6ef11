#pragma once

#include "runtime/sim/machine/memory.h"
#include "runtime/sim/tensor_cores/product.h"

namespace kiln::sim {

/// An operand of wgmma or tcgen05 in a block's shared memory, as a descriptor gives it. A row is
/// one of A's M or B's N, and memory is read in chunks of 16 bytes.
class SharedMatrix {
 public:
  static constexpr uint32_t chunk_bytes = 16;

  /// With `padded`, a chunk holds 16 elements of 4 or 6 bits, and then nothing.
  SharedMatrix(Block& block, Word descriptor, Type type, bool transposed, bool padded = false);

  /// Reads the 16 rows from `first` on.
  void read_a(const Instruction& in, Access& access, int first, int depth, MatrixA& a,
              ProductPoison& poison) const;
  /// Reads `rows` rows into a B of `columns` columns, from column `first` on.
  void read_b(const Instruction& in, Access& access, int first, int rows, int columns, int depth,
              MatrixB& b, ProductPoison& poison) const;
  /// The chunk that holds element `k` of a row.
  Place chunk(const Instruction& in, Warp& warp, uint32_t row, uint32_t k) const;

 private:
  template <class Spoil>
  void read(const Instruction& in, Access& access, int first, int rows, int depth, float* out,
            int row_step, int depth_step, Spoil spoil) const;

  Block& block_;
  uint32_t start_, leading_, stride_, base_, swizzle_;
  Type type_;
  uint32_t bits_;  ///< That an element takes, with its share of the padding.
  bool transposed_, padded_;
};

}  // namespace kiln::sim
