#pragma once

#include <array>

#include "runtime/sim/machine/machine.h"

// One warp's share of an MMA: 16 rows. Inputs of up to 32 bits are exact as floats, and so are an
// instruction's sums of 8-bit integer products.
namespace kiln::sim {

inline constexpr int product_rows = 16, max_product_depth = 128, max_product_columns = 256;

/// Where an MMA's poison lies: a bad row of A spoils that row of the result, and B's a column.
struct ProductPoison {
  uint32_t rows = 0;
  std::array<bool, max_product_columns> columns{};
  Origin origin;
  bool any = false;
};

struct MatrixA {
  std::array<std::array<float, max_product_depth>, product_rows> at;
};
/// Row k starts at `k * columns`.
using MatrixB = std::array<float, size_t{64} * max_product_columns>;
using MatrixD = std::array<std::array<float, max_product_columns>, product_rows>;

/// Decodes `count` packed elements.
void decode_elements(Type type, const uint8_t* bytes, int count, float* out);

/// Decodes a register of an MMA's operand, and returns how many elements it holds.
int decode_register(Type type, bool widened, Word bits, float* out);

/// Reads A from `count` registers, the first of which is operand `first`.
void read_a_fragment(Warp& warp, const Instruction& in, int first, int count, MatrixA& a,
                     ProductPoison& poison);
/// Spreads a compressed sparse A out to `depth` columns.
void expand_sparse(Warp& warp, const Instruction& in, const Word* metadata, int selector, int depth,
                   MatrixA& a);
void multiply(const MatrixA& a, const MatrixB& b, int depth, int columns, MatrixD& product);
/// Sets the outputs to the product, plus the registers from operand `addend` on if that is >= 0.
void accumulate(Warp& warp, const Instruction& in, const MatrixD& product, int addend,
                const ProductPoison& poison);

}  // namespace kiln::sim
