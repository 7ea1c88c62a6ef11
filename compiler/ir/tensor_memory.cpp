#include "compiler/ir/tensor_memory.h"

#include <numeric>

#include "compiler/ir/facts.h"

namespace kiln::ir {

int64_t instruction_columns(TmemMmaOp op) {
  const int64_t n = shape_of(op.getB())[1];
  TmemAllocOp acc = op.getMatrix().getDefiningOp<TmemAllocOp>();
  const bool integers = op.getAType() == "i8" || op.getAType() == "u8";
  const bool coarse = (integers && acc.getPair()) ||
                      (isa<TmemType>(op.getA().getType()) && suits_a_in_tmem(acc.getRows(), n) &&
                       instruction_rows(acc.getRows()) == 128);
  const auto step = [&](int64_t width) { return coarse || (integers && width > 32) ? 16 : 8; };
  int64_t width = std::min<int64_t>(n, acc.getPair() ? 128 : 256);
  while (n % width != 0 || width % step(width) != 0) --width;
  return width;
}

std::optional<Product> tensor_memory_product(const Target& target, DType input, int warps,
                                             int64_t m, int64_t n, int64_t k) {
  if (warps % 4 != 0 || m % 64 != 0) return std::nullopt;
  const int rows = static_cast<int>(instruction_rows(m)),
            own = rows == 128 && warps % 8 == 0 ? 8 : 4;
  const int along_m = static_cast<int>(std::gcd(warps / own, m / rows)),
            along_n = warps / own / along_m;
  for (int width = 256; width >= 8; width -= 8) {
    if (n % (width * along_n) != 0) continue;
    std::optional<MmaAtom> atom = tensor_memory_atom(target, input, rows, width, own);
    if (atom && k % atom->k == 0) return Product(*atom, along_m, along_n, m, n, k);
  }
  return std::nullopt;
}

bool uses_pairs(LaunchOp launch) {
  return llvm::any_of(collect<TmemAllocOp>(launch),
                      [](TmemAllocOp tmem) { return tmem.getPair(); });
}

}  // namespace kiln::ir
