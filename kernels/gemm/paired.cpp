// A pair of blocks sums a tile of 256 rows, and takes over those of pairs that have not started.
// The tile-level `mma` takes no block scales, so the roles are written out.

#include "kernels/gemm/paired.h"

namespace kiln::kernels {

void multiply_in_pairs(BlockFormat format, const Tensor& a, const Tensor& a_scales, const Tensor& b,
                       const Tensor& b_scales, const Tensor& c) {
  // Two accumulators of 256 columns would leave no room for scales.
  constexpr int64_t side = 128, slice_columns = 64;
  constexpr int stages = 6;
  const int64_t count = side / 16 * elements_in_16_bytes(format) / scale_group(format);
  const Value rows = cdiv(c.dim(0), 2 * side), columns = cdiv(c.dim(1), side),
              steps = cdiv(a.dim(1), side);
  launch({.grid = 2 * rows * columns, .cluster = 2}, [&] {
    const Pipeline ab =
        pipeline(stages, {shared({side, side}, u8, "a"), shared({side, side / 2}, u8, "b")});
    const TensorMemory acc =
        tensor_memory({side, 2 * side}, f32, {.pair = true, .name = "accumulator"});
    const Pipeline results = pipeline(2, {});  // Its stages are the halves of `acc`.
    const Barriers both_full(stages, 2, "both full");
    const BlockQueue queue(14);
    const auto for_each_tile = [&](const std::function<void(const Value&, const Value&)>& body) {
      queue.for_each([&](const Value& block) {
        const auto [i, j] = banded_tile(block / 2, rows, columns);
        body(i * (2 * side) + cluster_rank() * side, j * side);
      });
    };
    const TensorMemory of_a = tensor_memory({side, stages * count}, u32, {.name = "a's scales"}),
                       of_b = tensor_memory({side, stages * count}, u32, {.name = "b's scales"});
    const auto scales_in = [&](const Stage& s) {
      const Value first = s.index() * count;
      return BlockScales{format, of_a.columns(first, count), of_b.columns(first, count)};
    };

    role({.warps = 4, .name = "epilogue"}, [&] {
      for_each_tile([&](const Value& row, const Value& column) {
        const Stage half = results.consume();
        for (Value first : range(0, side, slice_columns)) {
          const Value slice = load(acc.columns(half.index() * side + first, slice_columns));
          store(c.window(slice.shape(), {row, column + first}),
                cast(where(steps > 0, slice, 0), c.dtype()));
        }
        half.release();
      });
    });
    for (const bool left : {true, false})
      role({.warps = 4, .name = left ? "a's scales" : "b's scales"}, [&] {
        for_each_tile([&](const Value& row, const Value& column) {
          for (Value k : range(steps)) {
            const Stage s = ab.produce();
            store_scales(left ? scales_in(s).a : scales_in(s).b,
                         (left ? a_scales : b_scales)
                             .window({side, count}, {left ? row : column, k * count}));
            s.commit();
          }
        });
      });
    role({.warps = 1, .name = "products"}, [&] {
      const Value leads = cluster_rank() == 0;
      for_each_tile([&](const Value&, const Value&) {
        const Stage half = results.produce();
        for (Value k : range(steps)) {
          const Stage s = ab.consume();
          both_full[s.index()].arrive_in(0);
          for (auto _ : when(leads)) {
            both_full[s.index()].wait(s.parity());
            start_mma(s[0], s[1], acc.columns(half.index() * side, side),
                      {.keep = k > 0, .scales = scales_in(s)});
            s.release_after_products();
          }
        }
        for (auto _ : when(leads)) half.commit_after_products();
      });
    });
    role({.warps = 1, .name = "producer"}, [&] {
      for_each_tile([&](const Value& row, const Value& column) {
        for (Value k : range(steps)) {
          const Stage s = ab.produce();
          copy(a.window({side, side}, {row, k * side}), s[0]);
          copy(b.transpose().window({side, side / 2},
                                    {k * side, column + cluster_rank() * (side / 2)}),
               s[1]);
        }
      });
    });
    queue.add_role();
  });
}

}  // namespace kiln::kernels
