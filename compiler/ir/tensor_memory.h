#pragma once

#include "compiler/ir/products.h"

// Tensor memory has 128 lanes of 512 cells. Each 128 rows of a matrix take its width in columns.
// If its rows are a multiple of 128, row r is in lane r % 128. Otherwise they are a multiple of 64,
// and each 64 take half of every warp's lanes:
//
//   row r is in lane 32 (r % 64 / 16) + 16 (r / 64 % 2) + r % 16
namespace kiln::ir {

inline constexpr int tensor_memory_columns = 512;
/// On a launch: the columns that it allocates, and where in shared memory their address is.
inline constexpr llvm::StringLiteral tensor_columns_attribute = "kiln.tensor_columns";
inline constexpr llvm::StringLiteral tensor_address_attribute = "kiln.tensor_address";

inline int64_t columns_taken(TmemAllocOp tmem) {
  return ceil_div(tmem.getRows(), 128) * tmem.getColumns();
}
/// The rows of A that one instruction takes from each block.
inline int64_t instruction_rows(int64_t rows) { return rows % 128 == 0 ? 128 : 64; }
/// The PTX ISA allows any multiple of 8 columns, but with 128 rows of A in tensor memory CUTLASS
/// uses only multiples of 16. Where the compiler has the choice, it keeps to those.
inline bool suits_a_in_tmem(int64_t rows, int64_t columns) {
  return instruction_rows(rows) == 64 || columns % 16 == 0;
}
/// The columns of B that one instruction takes from each block.
int64_t instruction_columns(TmemMmaOp op);

/// A product that `warps` warps sum in tensor memory, if the target can.
std::optional<Product> tensor_memory_product(const Target& target, DType input, int warps,
                                             int64_t m, int64_t n, int64_t k);
inline bool accumulates_in_tmem(const MmaAtom& atom) { return atom.instruction == "tcgen05.mma"; }
bool uses_pairs(LaunchOp launch);

}  // namespace kiln::ir
