#include "kernels/gemm/int4.h"

#include <bit>

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm/product.h"

namespace kiln::kernels {
namespace {

void require_group_size(int size) {
  require(size == 32 || size == 64 || size == 128 || size == 256,
          "group_size must be 32, 64, 128 or 256");
}

Value words_for(const Value& depth) { return cdiv(depth, 32) * 4; }

/// Also shares out the steps along K, where the tiles alone would leave SMs idle: a light tile's
/// within a cluster, and another's with a second launch.
Tiling split_if_few(Tiling t, const Workload& sizes) {
  const bool is_light = target().wgmma && t.n <= 16;
  Tilings choices{t};
  if (!is_light) choices.push_back(with_split(t));
  for (int parts = 2; is_light && parts <= 8; parts *= 2)
    choices.emplace_back(t).tiling.cluster = parts;
  t = choose_tiling(choices, sizes, "");
  t.split = tunable("split", {0, 1}, t.split) == 1;
  t.cluster =
      is_light && !t.split ? static_cast<int>(tunable("parts", {1, 2, 4, 8}, t.cluster)) : 1;
  if (!is_light || t.split) return t;
  const Value blocks_an_sm =
      cdiv(cdiv(sizes.n, t.m) * cdiv(sizes.m, t.n), typical_clusters(t.cluster));
  // With no second block on its SM to hide its waits, a tile takes longer steps.
  if (choose(blocks_an_sm <= 1))
    t.k = 512;
  else if (t.m == 64 && t.cluster > 1 && choose(blocks_an_sm > 2))
    t.occupancy = 3;
  return t;
}

/// x[M,K] times the transpose of the weight [N,K] that `quantize_int4` packed.
Tensor int4_matmul(Tensor x, Tensor packed, Tensor scales, std::optional<Tensor> zeros,
                   int group_size) {
  require(packed.rank() == 2, "packed must be a matrix of i32");
  const Int4Weights weights(x, packed.expand_dims(0), scales.expand_dims(0),
                            zeros ? std::optional(zeros->expand_dims(0)) : std::nullopt,
                            group_size);
  const Tensor y = output({x.dim(0), packed.dim(0)}, x.dtype());
  work(2 * cast(y.numel(), i64) * x.dim(1),
       4 * cast(packed.numel(), i64) + 2 * (cast(x.numel(), i64) + y.numel() + scales.numel()));

  x = aligned(x);
  // Unpacking a row of weights takes longer than fetching a plain one would.
  const Workload sizes{y.dim(0), y.dim(1), x.dim(1), x.dtype(), {}, {.bytes = 26, .time = 125}};
  const Tiling t = split_if_few(weights.tiling(x.dim(0)), sizes);
  const auto product = [&](const TileWork& w) {
    return weights.product(t, x, 0, w.row, w.column * t.n, w.first_step, w.end_step);
  };
  launch_product(t, sizes, product, store_to(y));
  return y;
}

/// Rounds each group of a row of w[N,K] to 16 even steps that span it and include zero. Gives
/// packed, scales and zeros, with w about (number - zero) * scale.
void quantize_int4(Tensor w, int group_size) {
  require(w.rank() == 2 && (is_half(w.dtype()) || w.dtype() == f32),
          "w must be a matrix of f16, bf16 or f32");
  require_group_size(group_size);
  const Value groups = cdiv(w.dim(1), group_size);
  const Tensor packed = output({w.dim(0), words_for(w.dim(1))}, i32);
  const Tensor scales = output({groups, w.dim(0)}, w.dtype());
  const Tensor zero_points = output({groups, w.dim(0)}, u8);
  const int64_t rows = 4096 / group_size;
  launch({.grid = cdiv(w.dim(0), rows) * groups, .warps = 4}, [&] {
    const Values at{block() / groups, block() % groups};
    const Value v = widen(load(w.tile({rows, group_size}, at)));
    const Value low = minimum(min(v, 1, keep_dims), 0), high = maximum(max(v, 1, keep_dims), 0);
    const Value scale = cast(high / 15 - low / 15, w.dtype(), Rounding::up);
    const Value step = where(scale == 0, 1, widen(scale)), zero = round(-low / step);
    store(packed.tile({rows, group_size / 8}, at),
          pack_int4(cast(clamp(round(v / step) + zero, 0, 15), i32)));
    store(scales.transpose().tile({rows, 1}, at), scale);
    store(zero_points.transpose().tile({rows, 1}, at), cast(zero, u8));
  });
}

}  // namespace

Int4Weights::Int4Weights(const Tensor& x, const Tensor& packed, const Tensor& scales,
                         const std::optional<Tensor>& zeros, int group_size)
    : packed_(packed), scales_(scales), zeros_(zeros), group_size_(group_size) {
  require(x.rank() == 2 && is_half(x.dtype()), "x must be a matrix of f16 or bf16");
  require_group_size(group_size);
  require(packed.dtype() == i32, "packed must be a matrix of i32");
  require(packed.dim(2) == words_for(x.dim(1)), "packed must have 4 words for each 32 of K");
  const Values groups{packed.dim(0), cdiv(x.dim(1), group_size), packed.dim(1)};
  require_shape(scales, groups, "scales must be [K / group_size, N], rounded up");
  require(is_half(scales.dtype()) || scales.dtype() == f32, "scales must be f16, bf16 or f32");
  if (zeros) require_shape(*zeros, groups, "zeros must have the shape of scales");
  require(!zeros || zeros->dtype() == u8, "zeros must be u8");
}

Tiling Int4Weights::tiling(const Value& tokens) const {
  // Warps that sit side by side each unpack a whole group, which must fit in their registers.
  const int64_t widest = target().wgmma ? 128 : group_size_ > 128 ? 32 : 64;
  const int64_t n = std::bit_ceil<uint64_t>(std::max<int64_t>(8, choose_extent(tokens, widest)));
  const int64_t m = tunable("rows", {64, 128}, n > (target().wgmma ? 16 : 32) ? 128 : 64);
  return {.m = m,
          .n = n,
          .k = std::max(n > 32 ? 128 : 256, group_size_),
          .warps = static_cast<int>(m / 16),
          .stages = 0,
          .transposed = true,
          .cluster_axis = ClusterAxis::k,
          .occupancy = target().wgmma && m == 64 && n <= 32 ? 2 : 1};
}

Value Int4Weights::product(const Tiling& t, const Tensor& x, const Value& matrix, const Value& i,
                           const Value& token, const Value& first_step,
                           const Value& end_step) const {
  const int64_t parts = t.k / group_size_;
  const AccessOptions once{.cache = t.n <= 32 ? Cache::streaming : Cache::standard};
  Var acc = zeros({t.m, t.n}, f32);
  for (Value k : range(first_step, end_step)) {
    const auto by_group = [&](const Tensor& table) {
      return split(load(table.transpose().tile({t.m, parts}, {matrix, i, k}), once), 1, parts);
    };
    const Values words = split(load(packed_.tile({t.m, t.k / 8}, {matrix, i, k}), once), 1, parts);
    const Values inputs = split(load(x.transpose().window({t.k, t.n}, {k * t.k, token})), 0, parts);
    const Values scale = by_group(scales_), zero = zeros_ ? by_group(*zeros_) : Values(parts, 8);
    for (int64_t p = 0; p < parts; ++p)
      acc += mma(unpack_int4(words[p], zero[p], x.dtype()), inputs[p]) * widen(scale[p]);
  }
  return acc;
}

void add_int4_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("int4_matmul", int4_matmul, {"x", "packed", "scales", "zeros", {"group_size", 128}}));
  library.push_back(define("quantize_int4", quantize_int4, {"w", {"group_size", 128}}));
}

}  // namespace kiln::kernels
