#include "kernels/families.h"
#include "kernels/gemm/product.h"

namespace kiln::kernels {
namespace {

BlockFormat format_of(DType elements, DType scales, int fp6_exponent_bits) {
  using enum BlockFormat;
  require(elements == e4m3 || elements == e5m2 || elements == u8,
          "a and b must be e4m3, e5m2, or u8 that holds fp4 or fp6");
  require(fp6_exponent_bits == 0 ||
              (elements == u8 && (fp6_exponent_bits == 2 || fp6_exponent_bits == 3)),
          "fp6_exponent_bits must be 2 or 3 for u8 that holds fp6, and else 0");
  require(scales == u8 || (scales == e4m3 && elements == u8 && fp6_exponent_bits == 0),
          "the scales must be u8 exponents, or e4m3 for fp4");
  if (elements != u8) return elements == e4m3 ? mxfp8_e4m3 : mxfp8_e5m2;
  if (fp6_exponent_bits != 0) return fp6_exponent_bits == 2 ? mxfp6_e2m3 : mxfp6_e3m2;
  return scales == u8 ? mxfp4 : nvfp4;
}

Tensor matmul_mx(Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, DType to,
                 int fp6_exponent_bits) {
  require(a.rank() == 2 && b.rank() == 2 && a_scales.rank() == 2 && b_scales.rank() == 2,
          "a, b and their scales must be matrices");
  require(a.dtype() == b.dtype() && a_scales.dtype() == b_scales.dtype(),
          "a and b must have one format");
  require(a.dim(1) == b.dim(1), "a is [M,K] and b is [N,K], but their K differ");
  const BlockFormat format = format_of(a.dtype(), a_scales.dtype(), fp6_exponent_bits);
  constexpr int64_t side = 128;
  const int group_bytes = 16 * scale_group(format) / elements_in_16_bytes(format);
  for (const auto& [operand, scales] : {std::tie(a, a_scales), std::tie(b, b_scales)})
    require(scales.dim(0) == operand.dim(0) && scales.dim(1) == cdiv(operand.dim(1), group_bytes),
            "each row needs a scale for each 32 elements, or for each 16 with e4m3 scales");
  const Tensor c = output({a.dim(0), b.dim(0)}, to);
  work(cast(c.numel(), i64) * a.dim(1) * (elements_in_16_bytes(format) / 8), 0);
  a = in_aligned_rows(a.view(u8)), b = in_aligned_rows(b.view(u8));
  a_scales = a_scales.view(u8), b_scales = b_scales.view(u8);
  // A constant tells the compiler that there is no second row of tiles to pair a block with.
  const Value rows = choose(c.dim(0) > side) ? cdiv(c.dim(0), side) : 1;
  launch({.grid = {rows, cdiv(c.dim(1), side)}, .warps = target().tensor_memory ? 4 : 8}, [&] {
    const Value i = block(0), j = block(1);
    ScaledSum sum({side, side}, format);
    for (Value k : range(cdiv(a.dim(1), side)))
      sum.add(a.tile({side, side}, {i, k}), a_scales.tile({side, side / group_bytes}, {i, k}),
              b.tile({side, side}, {j, k}), b_scales.tile({side, side / group_bytes}, {j, k}));
    store(c.tile({side, side}, {i, j}), cast(sum.result(), to));
  });
  return c;
}

}  // namespace

void add_block_scaled_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("matmul_mx", matmul_mx,
             {"a", "a_scales", "b", "b_scales", {"to", bf16}, {"fp6_exponent_bits", 0}}));
}

}  // namespace kiln::kernels
