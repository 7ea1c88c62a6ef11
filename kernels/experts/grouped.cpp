// Products whose rows come in groups, each with a matrix of its own.

#include "kernels/common.h"
#include "kernels/experts/groups.h"
#include "kernels/families.h"
#include "kernels/gemm/fp8.h"
#include "kernels/gemm/int4.h"
#include "kernels/gemm/paired.h"

namespace kiln::kernels {

std::vector<Blocking> group_blockings() {
  if (!target().wgmma) return {{128, 128, 32, 8}, {64, 128, 32, 4}};
  return {
      {128, 256, 64, 8}, {64, 256, 64, 4}, {128, 128, 64, 4}, {64, 128, 64, 4}, {128, 192, 64, 4}};
}

void multiply_groups(const Groups& groups, const Tensor& a, const Tensor& b, const Tensor& c) {
  if (!groups.is_masked() && suits_paired_products(a.dtype(), c.dim(0) / maximum(b.dim(0), 1)))
    return paired_grouped_gemm(a, b, groups.ends(), c);
  const Blocking t = choose_blocking(group_blockings(), groups.workload(c.dim(1), a.dim(1)));
  groups.fill(t, c, [&](const GroupTile& tile) {
    Var acc = zeros({t.m, t.n}, f32);
    for (Value k : range(tile.steps(a.dim(1), t.k)))
      acc = mma(a.window({t.m, t.k}, {tile.row, k * t.k}),
                b.tile({t.k, t.n}, {tile.group, k, tile.column}), acc);
    return Value(acc);
  });
}

void multiply_along_k(const Tensor& ends, const Tensor& a, const Tensor& b, const Tensor& c) {
  const Blocking t = choose_blocking(
      group_blockings(),
      {.m = c.dim(0) * c.dim(1), .n = c.dim(2), .k = a.dim(1) / maximum(c.dim(0), 1)},
      "along_k_blocking");
  const Value rows = cdiv(c.dim(1), t.m), columns = cdiv(c.dim(2), t.n);
  launch_blocks(t, c.dim(0) * rows, columns, [&] {
    for (Value number : range(block(), c.dim(0) * rows * columns, block_count())) {
      independent_trips();
      const Value group = number / (rows * columns);
      const auto [i, j] = banded_tile(number % (rows * columns), rows, columns, 16);
      const Value begin = cast(load(ends[group - 1]), index_type()),
                  end = cast(load(ends[group]), index_type());
      Var acc = zeros({t.m, t.n}, f32);
      for (Value k : range(begin, end, t.k))
        acc = mma(a.slice(1, 0, end).window({t.m, t.k}, {i * t.m, maximum(k, 0)}),
                  b.slice(0, 0, end).window({t.k, t.n}, {maximum(k, 0), j * t.n}), acc);
      store(c.tile({t.m, t.n}, {group, i, j}), cast(acc, c.dtype()));
    }
  });
}

namespace {

void declare_work(const Tensor& a, const Tensor& b, const Tensor& c) {
  const auto bytes = [](const Tensor& x) { return cast(x.numel(), i64) * size_of(x.dtype()); };
  work(2 * cast(a.numel(), i64) * c.dim(-1), bytes(a) + bytes(b) + bytes(c));
}

void grouped_matmul(Tensor a, Tensor b, Tensor ends) {
  require(a.rank() >= 2 && (b.rank() == 3 || (b.rank() == 2 && a.rank() == 2)),
          "a must be [M,K] and b [groups,K,N], or for groups along K, [K,N]");
  require(is_half(a.dtype()) && a.dtype() == b.dtype(), "a and b must both be f16 or bf16");
  require(a.dim(-1) == b.dim(-2), "the inner extents differ");
  if (b.rank() == 2) {
    const Tensor c = output({ends.numel(), a.dim(0), b.dim(1)}, a.dtype());
    declare_work(a, b, c);
    Groups::checked(b, ends.numel(), ends);
    return multiply_along_k(ends, in_aligned_rows(a.transpose()).transpose(), in_aligned_rows(b),
                            c);
  }
  const Groups groups = Groups::checked(a, b.dim(0), ends);
  const Tensor c = groups.output(b.dim(2), a.dtype());
  declare_work(a, b, c);
  a = aligned(groups.as_matrix(a)), b = aligned(b);
  multiply_groups(groups, a, b, c);
}

void grouped_matmul_backward(Tensor grad, Tensor a, Tensor b, Tensor ends) {
  require(a.rank() == 2 && b.rank() == 3, "only packed groups of rows have gradients");
  require(is_half(a.dtype()) && a.dtype() == b.dtype() && a.dtype() == grad.dtype(),
          "grad, a and b must all be f16, or all bf16");
  require(a.dim(1) == b.dim(1), "the inner extents differ");
  require_shape(grad, {a.dim(0), b.dim(2)}, "grad must have the result's shape");
  const Groups groups = Groups::checked(a, b.dim(0), ends);
  const Tensor da = output_gradient("a", a), db = output_gradient("b", b);
  grad = in_aligned_rows(grad);
  if (da.defined()) multiply_groups(groups, grad, aligned(b).transpose(), da);
  if (db.defined()) multiply_along_k(ends, in_aligned_rows(a).transpose(), grad, db);
}

/// TMA can fetch a tile's scales with its operands if they start on a 16-byte boundary.
Value aligned_row(const GroupTile& tile) { return (cdiv(tile.row, 4) + tile.group) * 4; }

/// Launches a copy of `scales` in which each tile's start there.
Tensor align_scales(const Groups& groups, const Tensor& scales) {
  const Shape shape{128, 32};
  const Tensor moved =
      aligned_workspace({scales.dim(1), scales.dim(0) + 4 * groups.ends().dim(0)}, f32).transpose();
  groups.for_tiles({shape[0], shape[1], 0, 8}, scales.dim(1), [&](const GroupTile& tile) {
    const Tensor own = tile.in(scales, shape);
    store(moved.window(shape, {aligned_row(tile), tile.column * shape[1]}), load(own),
          {.mask = tile.is_real && coords(own, 0) < tile.end});
  });
  return moved;
}

void grouped_scaled_matmul(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor ends,
                           DType dtype) {
  require(b.rank() == 3 && b_scale.rank() == 3, "b and b_scale must have a matrix for each group");
  require(b_scale.dim(0) == b.dim(0), "b and b_scale must have a matrix for each group");
  const Groups groups = Groups::checked(a, b.dim(0), ends);
  const Tensor c = groups.output(b.dim(2), dtype);
  declare_work(a, b, c);
  a = groups.as_matrix(a), a_scale = groups.as_matrix(a_scale);
  require(a_scale.dim(0) == a.dim(0), "a's scales must have a row for each of a's");
  require(a.dim(1) == b.dim(1), "the inner extents differ");
  ScaledProduct product(a, b, a_scale, b_scale, dtype, false);
  const bool moves = target().tma && choose(a_scale.dim(1) > 1 && a.dim(0) > 1);
  if (moves) product.move_row_scales(align_scales(groups, a_scale));
  std::vector<Blocking> choices = product.blockings();
  std::erase_if(choices, [](const Blocking& t) { return t.split || t.cluster > 1; });
  Workload load = groups.workload(c.dim(1), a.dim(1));
  load.unit = ScaledProduct::block_side;
  const Blocking t = choose_blocking(choices, load);
  groups.fill(t, c, [&](const GroupTile& tile) {
    const Value sum = product.tile(t, tile.group, tile.row, moves ? aligned_row(tile) : tile.row,
                                   tile.column, 0, tile.steps(a.dim(1), t.k), Cache::standard);
    // The scales of unused rows may be NaN.
    return product.has_late_scales() ? where(tile.is_real, sum, 0) : sum;
  });
}

void grouped_int4_matmul(Tensor x, Tensor packed, Tensor scales, Tensor ends,
                         std::optional<Tensor> zeros_given, int group_size) {
  require(packed.rank() == 3, "packed must have a matrix for each group of rows");
  const Groups groups = Groups::checked(x, packed.dim(0), ends);
  const Int4Weights weights(groups.as_matrix(x), packed, scales, zeros_given, group_size);
  const Tensor y = groups.output(packed.dim(1), x.dtype());
  declare_work(x, packed, y);
  x = aligned(groups.as_matrix(x));
  // Groups differ, so a tile has room for twice their mean.
  const Tiling w = weights.tiling(cdiv(2 * x.dim(0), maximum(packed.dim(0), 1)));
  const Blocking t{.m = w.n, .n = w.m, .k = w.k, .warps = w.warps, .occupancy = w.occupancy};
  groups.fill(t, y, [&](const GroupTile& tile) {
    return transpose(
        weights.product(w, x, tile.group, tile.column, tile.row, 0, tile.steps(x.dim(1), t.k)));
  });
}

}  // namespace

void add_grouped_kernels(std::vector<Kernel>& library) {
  library.push_back(define("grouped_matmul", grouped_matmul, {"a", "b", "ends"}));
  library.push_back(define_backward(library.back(), grouped_matmul_backward,
                                    {"grad", "a", "b", "ends"}, {"a", "b"}));
  library.push_back(define("grouped_scaled_matmul", grouped_scaled_matmul,
                           {"a", "b", "a_scale", "b_scale", "ends", {"dtype", bf16}}));
  library.push_back(define("grouped_int4_matmul", grouped_int4_matmul,
                           {"x", "packed", "scales", "ends", "zeros", {"group_size", 128}}));
}

}  // namespace kiln::kernels
