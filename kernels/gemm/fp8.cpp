#include "kernels/gemm/fp8.h"

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {

ScaledProduct::Scales::Scales(const Tensor& given, const Tensor& operand) : scales(given) {
  require(scales.dtype() == f32, "scales must be f32");
  const Value lines = scales.dim(1), steps = scales.dim(2);
  require((lines == 1 || lines == operand.dim(1) || lines == cdiv(operand.dim(1), block_side)) &&
              (steps == 1 || steps == cdiv(operand.dim(2), block_side)),
          "each axis of a scale has extent 1, or one for each 128 of the operand's, or (on M and "
          "N) the operand's");
  varies_along_k = choose(steps != 1);
  lines_for_each = choose(lines == 1) ? 0 : choose(lines == operand.dim(1)) ? 1 : block_side;
}

// Where lines share a scale, `first` is a multiple of `count`.
Value ScaledProduct::Scales::at(const Value& group, const Value& first, int64_t count,
                                const Value& step) const {
  const Tensor own = scales[group];
  if (lines_for_each == 0) return load(own[0][step]);
  if (lines_for_each == 1) return load(own.window({count, 1}, {first, step}));
  if (block_side % count == 0) return load(own[first / block_side][step]);
  return gather(own, {(first + iota({count, 1}, 0)) / block_side, step});
}

ScaledProduct::ScaledProduct(const Tensor& a, const Tensor& b, const Tensor& a_scale,
                             const Tensor& b_scale, DType result, bool fast_accumulation)
    : left_(a_scale.expand_dims(0), a.expand_dims(0)),
      right_(b_scale.transpose(), b.transpose()),
      promotes_(!fast_accumulation || left_.varies_along_k || right_.varies_along_k) {
  require(a.dtype() == e4m3 || a.dtype() == e5m2, "fp8 is e4m3 or e5m2");
  require(a.dtype() == b.dtype(), "a and b must have one type");
  require(is_half(result) || result == f32, "dtype must be f16, bf16 or f32");
  a_ = in_aligned_rows(a), b_ = in_aligned_rows(b.transpose()).transpose();
}

Tilings ScaledProduct::tilings() const {
  constexpr int64_t k = block_side;
  if (!target().wgmma) return {whole(128, 128, k, 8), whole(64, 64, k, 4)};
  // Two warpgroups on one tile hide each other's promotions, which two that take turns cannot.
  Tilings list{promotes_ ? whole(128, 128, k, 8) : in_turn(128, 128, k), whole(128, 64, k, 8),
               whole(64, 128, k, 8), whole(64, 64, k, 8)};
  // The widest tile has no registers left for a scale for each column.
  if (!right_.varies_along_k || right_.lines_for_each != 1)
    list.insert(list.begin(),
                {whole(128, 256, k, 8), {in_pairs(whole(128, 256, k, 8)), std::nullopt}});
  // Few rows make few tiles, each of which waits for every step's promotion.
  if (choose(a_.dim(0) <= 256))
    list.insert(list.end(), {with_split(whole(64, 128, k, 8)), with_split(whole(128, 128, k, 8))});
  return list;
}

// Hopper's fp8 accumulator keeps about 14 bits, so each step's product is added to an f32 tile.
// That takes registers for both, so a wide tile goes in parts.
Value ScaledProduct::tile(const Tiling& t, const Value& group, const Value& row,
                          const Value& scale_row, const Value& j, const Value& first_step,
                          const Value& end_step, Cache of_b) const {
  const int64_t width = promotes_ ? std::min(t.n, block_side) : t.n, parts = t.n / width;
  const auto of_columns = [&](const Value& first, int64_t count, const Value& step) {
    const Value scales = right_.at(group, j * t.n + first, count, step);
    return scales.rank() == 0 ? scales : transpose(scales);
  };
  // Scales that take few registers are loaded early, and applied together.
  const Value of_rows = left_.varies_along_k ? 1 : left_.at(0, scale_row, t.m, 0);
  const Value of_all = right_.is_single() ? of_columns(0, t.n, 0) : 1;
  std::vector<Var> acc;
  for (int64_t p = 0; p < parts; ++p) acc.emplace_back(zeros({t.m, width}, f32));
  for (Value k : range(first_step, end_step)) {
    const Value x = load(a_.window({t.m, t.k}, {row, k * t.k}));
    const Values y = split(load(b_.tile({t.k, t.n}, {group, k, j}), {.cache = of_b}), 1, parts);
    Values scales(parts, left_.varies_along_k ? left_.at(0, scale_row, t.m, k) : 1);
    for (int64_t p = 0; p < parts && right_.varies_along_k; ++p)
      scales[p] = scales[p] * of_columns(p * width, width, k);
    for (int64_t p = 0; p < parts; ++p)
      acc[p] = promotes_ ? acc[p] + mma(x, y[p]) * scales[p] : mma(x, y[p], acc[p]);
  }
  const Value result = concatenate(Values(acc.begin(), acc.end()), 1) * (of_rows * of_all);
  return right_.varies_along_k || right_.is_single() ? result : result * of_columns(0, t.n, 0);
}

namespace {

Tensor as_matrix(Tensor scales) {
  require(scales.rank() == 2 || (scales.rank() < 2 && choose(scales.numel() == 1)),
          "a scale is one number or a matrix");
  while (scales.rank() < 2) scales = scales.expand_dims(0);
  return scales;
}

Tensor scaled_matmul(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, DType dtype,
                     bool fast_accumulation) {
  require(a.rank() == 2 && b.rank() == 2, "a and b must be matrices");
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  const ScaledProduct product(a, b.expand_dims(0), as_matrix(a_scale),
                              as_matrix(b_scale).expand_dims(0), dtype, fast_accumulation);
  const Tensor c = output({a.dim(0), b.dim(1)}, dtype);
  work(2 * cast(c.numel(), i64) * a.dim(1),
       cast(a.numel(), i64) + b.numel() + cast(c.numel(), i64) * size_of(dtype));
  const Workload sizes{c.dim(0), c.dim(1), a.dim(1), a.dtype()};
  const Tiling t = choose_tiling(product.tilings(), sizes, "blocking");
  const Cache once = choose(c.dim(0) <= t.m) ? Cache::streaming : Cache::standard;
  const auto tile = [&](const TileWork& w) {
    return product.tile(t, 0, w.row * t.m, w.row * t.m, w.column, w.first_step, w.end_step, once);
  };
  launch_product(t, sizes, tile, store_to(c));
  return c;
}

}  // namespace

void add_fp8_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("scaled_matmul", scaled_matmul,
             {"a", "b", "a_scale", "b_scale", {"dtype", bf16}, {"fast_accumulation", false}}));
}

}  // namespace kiln::kernels
