// Products whose rows come in groups, each with a matrix of its own.

#include "kernels/common.h"
#include "kernels/experts/groups.h"
#include "kernels/families.h"
#include "kernels/gemm/fp8.h"
#include "kernels/gemm/int4.h"

namespace kiln::kernels {

Tilings group_tilings(const Workload& sizes) {
  if (target().tensor_memory)
    return {in_turn(128, 128, 64), in_turn(64, 128, 64), in_pairs(whole(128, 256, 64, 8)),
            in_pairs(in_turn(128, 192, 64))};
  if (!target().wgmma) return {whole(128, 128, 32, 8), whole(64, 128, 32, 4)};
  // The widest tiles lose the most to groups that are less even than the model takes them to be,
  // and nothing hides their stores. Small groups even out best in the smallest tiles, as long as L2
  // keeps a matrix for its group's second row of them.
  const bool is_deep = choose(sizes.k >= 4096);
  const bool are_small = !is_deep && has_small_groups(sizes.m, sizes.groups);
  return {{whole(128, 256, 64, 8), is_deep ? 4 : 6},
          {in_turn(64, 256, 64), 2},
          in_turn(128, 128, 64),
          {in_turn(64, 128, 64), are_small ? -15 : 3},
          in_turn(128, 192, 64)};
}

void multiply_groups(const Groups& groups, const Tensor& a, const Tensor& b, const Tensor& c) {
  const Workload sizes = groups.workload(c.dim(1), a.dim(1));
  const Tiling t = choose_tiling(group_tilings(sizes), sizes, "blocking");
  const AccessOptions once{.cache = groups.weight_cache()};
  groups.fill(t, c, [&](const GroupTile& tile) {
    Var acc = zeros({t.m, t.n}, f32);
    for (Value k : range(tile.steps(a.dim(1), t.k)))
      acc = mma(a.window({t.m, t.k}, {tile.row, k * t.k}),
                load(b.tile({t.k, t.n}, {tile.group, k, tile.column}), once), acc);
    return Value(acc);
  });
}

void multiply_along_k(const Tensor& ends, const Tensor& a, const Tensor& b, const Tensor& c) {
  const Workload sizes{.m = c.dim(1),
                       .n = c.dim(2),
                       .k = a.dim(1) / maximum(c.dim(0), 1),
                       .a = {.along_k = false},
                       .b = {.along_k = false},
                       .batches = c.dim(0)};
  Tilings choices = group_tilings(sizes);
  // Here a group's tiles are all equally long, so pairs of blocks keep in step.
  if (target().wgmma) choices.emplace_back(in_pairs(in_turn(128, 192, 64)), -5);
  const Tiling t = choose_tiling(choices, sizes, "along_k_blocking");
  const auto product = [&](const TileWork& w) -> Value {
    const Value begin = cast(load(ends[w.batch - 1]), index_type()),
                end = cast(load(ends[w.batch]), index_type());
    Var acc = zeros({t.m, t.n}, f32);
    for (Value k : range(begin, end, t.k))
      acc = mma(a.slice(1, 0, end).window({t.m, t.k}, {w.row * t.m, maximum(k, 0)}),
                b.slice(0, 0, end).window({t.k, t.n}, {maximum(k, 0), w.column * t.n}), acc);
    return acc;
  };
  launch_product(t, sizes, product, store_to(c));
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
  groups.for_tiles({.m = shape[0], .n = shape[1], .warps = 8, .stages = 0}, scales.dim(1),
                   [&](const GroupTile& tile) {
                     const Tensor own = tile.in(scales, shape);
                     store(moved.window(shape, {aligned_row(tile), tile.column * shape[1]}),
                           load(own), {.mask = tile.is_real && coords(own, 0) < tile.end});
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
  // Pairs come last, as tuning records hold places in this list.
  Tilings choices;
  for (const int cluster : {1, 2})
    for (const TilingChoice& choice : product.tilings())
      if (!choice.tiling.split && choice.tiling.cluster == cluster) choices.push_back(choice);
  const Tiling t =
      choose_tiling(choices, groups.workload(c.dim(1), a.dim(1), a.dtype()), "blocking");
  const Cache cache = groups.weight_cache();
  groups.fill(t, c, [&](const GroupTile& tile) {
    const Value sum = product.tile(t, tile.group, tile.row, moves ? aligned_row(tile) : tile.row,
                                   tile.column, 0, tile.steps(a.dim(1), t.k), cache);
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
  Tiling t = w;
  std::swap(t.m, t.n);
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
