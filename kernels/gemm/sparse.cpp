#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm/product.h"

namespace kiln::kernels {
namespace {

Tilings sparse_tilings() {
  if (!target().wgmma) return {whole(128, 64, 64, 4), whole(64, 64, 64, 4)};
  return {whole(128, 256, 64, 8),
          {in_pairs(whole(128, 256, 64, 8)), 5},
          with_split(in_pairs(whole(128, 256, 64, 8))),
          whole(128, 128, 128, 8),
          in_turn(64, 64, 128)};
}

// Positions are stored for each 64 by 64 block in the order of the threads that need them, since
// shared memory is what limits a sparse product. See docs/products.md.
constexpr int64_t block_side = 64, block_words = block_side * block_side / 16;

Values positions_shape(const Value& rows, const Value& depth) {
  return {cdiv(rows, block_side), cdiv(depth, block_side) * block_words};
}

/// From whole blocks to the [M,K/16] that `mma_sparse` takes.
Value unpack_positions(const Value& blocks) {
  const int64_t down = blocks.dim(0), across = blocks.dim(1) / block_words;
  return reshape(permute(reshape(blocks, {down, across, 4, 8, 4, 2}), {0, 2, 5, 3, 1, 4}),
                 {down * block_side, -1});
}

Value pack_positions(const Value& positions) {
  const int64_t down = positions.dim(0) / block_side, across = positions.dim(1) / 4;
  return reshape(permute(reshape(positions, {down, 4, 2, 8, across, 4}), {0, 4, 1, 3, 5, 2}),
                 {down, -1});
}

/// The matrix that `compress_sparse` made `kept` and `positions` of, times b[K,N].
Tensor sparse_matmul(Tensor kept, Tensor positions, Tensor b) {
  require(kept.rank() == 2 && b.rank() == 2, "kept and b must be matrices");
  require(is_half(b.dtype()) && kept.dtype() == b.dtype(), "kept and b must both be f16 or bf16");
  require(2 * kept.dim(1) == b.dim(0) && b.dim(0) % 4 == 0,
          "kept must be [M,K/2] for b[K,N], and K a multiple of 4");
  require(size_of(positions.dtype()) == 2 && is_integer(positions.dtype()),
          "positions must be 16-bit integers");
  require_shape(positions, positions_shape(kept.dim(0), b.dim(0)),
                "positions must be [M/64, 256 K/64], with both quotients rounded up");
  const Tensor c = output({kept.dim(0), b.dim(1)}, b.dtype());
  work(2 * cast(c.numel(), i64) * b.dim(0), 2 * (cast(kept.numel(), i64) + b.numel() + c.numel()));

  kept = aligned(kept), positions = aligned(positions), b = aligned(b);
  // It takes as long as a dense product of half the depth, with twice as much of b to fetch.
  Workload sizes{c.dim(0), c.dim(1), kept.dim(1), b.dtype(), {.bytes = 112}, {.bytes = 200}};
  const Tiling t = choose_tiling(sparse_tilings(), sizes, "blocking");
  sizes.k = b.dim(0);
  const auto product = [&](const TileWork& w) -> Value {
    const Value i = w.row, j = w.column;
    Var acc = zeros({t.m, t.n}, f32);
    for (Value k : range(w.first_step, w.end_step)) {
      const Tensor blocks =
          positions.view(u16).tile({t.m / block_side, t.k / block_side * block_words}, {i, k});
      acc = mma_sparse(kept.tile({t.m, t.k / 2}, {i, k}), unpack_positions(load(blocks)),
                       b.tile({t.k, t.n}, {k, j}), acc);
    }
    return acc;
  };
  launch_product(t, sizes, product, store_to(c));
  return c;
}

/// Stops if a four of this tile, which starts at `origin`, has too many nonzeros.
void refuse_crowded(const Value& fours, const Values& origin) {
  const Shape shape{fours.dim(0), fours.dim(1)};
  const Value column = origin[1] + iota(shape, 1) * 4;
  check(sum(fours != 0, 2) <= 2,
        "the weight is not 2:4 sparse: row {} has more than two nonzeros in columns {} to {}; "
        "prune=true keeps the two largest of each four",
        {origin[0] + iota(shape, 0), column, column + 3});
}

/// Gives kept[M,K/2], the two largest magnitudes in each four along a row of w[M,K], and their
/// positions. Unless it may `prune`, the other two must be zero.
void compress_sparse(Tensor w, bool prune) {
  require(w.rank() == 2 && is_half(w.dtype()), "w must be a matrix of f16 or bf16");
  require(w.dim(1) % 4 == 0, "a row's length must be a multiple of 4");
  const Tensor kept = output({w.dim(0), w.dim(1) / 2}, w.dtype());
  const Tensor positions = output(positions_shape(w.dim(0), w.dim(1)), i16);
  constexpr int64_t rows = block_side, width = 128;
  const Value columns = cdiv(w.dim(1), width);
  launch({.grid = cdiv(w.dim(0), rows) * columns, .warps = 8}, [&] {
    const Values at{block() / columns, block() % columns};
    const Value fours = reshape(load(w.tile({rows, width}, at)), {rows, width / 4, 4});
    if (!prune) refuse_crowded(fours, {at[0] * rows, at[1] * width});
    // Magnitudes order as their bits do, with NaN greatest; the earlier of equals wins.
    const Value place = iota(fours.shape(), 2);
    const Value key = (cast(bitcast(fours, u16), i32) & 0x7fff) * 4 + 3 - place;
    const Value best = max(key, 2, keep_dims);
    const Value second = max(where(key == best, -1, key), 2, keep_dims);
    const Value i = 3 - maximum(best & 3, second & 3), j = 3 - minimum(best & 3, second & 3);
    const auto pick = [&](const Value& chosen) {
      return max(where(place == chosen, cast(bitcast(fours, u16), i32), 0), 2, keep_dims);
    };
    const Value pairs = where(iota({1, 1, 2}, 2) == 0, pick(i), pick(j));
    store(kept.view(u16).tile({rows, width / 2}, at), cast(reshape(pairs, {rows, -1}), u16));
    const Value nibbles = reshape(i | (j ^ 1) << 2, {rows, width / 16, 4});
    store(positions.tile({1, width / block_side * block_words}, at),
          pack_positions(cast(sum(nibbles << 4 * iota(nibbles.shape(), 2), 2), i16)));
  });
}

}  // namespace

void add_sparse_kernels(std::vector<Kernel>& library) {
  library.push_back(define("sparse_matmul", sparse_matmul, {"kept", "positions", "b"}));
  library.push_back(define("compress_sparse", compress_sparse, {"w", {"prune", false}}));
}

}  // namespace kiln::kernels
