#include "kernels/gemm/paired.h"

namespace kiln::kernels {
namespace {

/// A block's rows, and the bytes of each that a stage holds.
constexpr int64_t block_rows = 128, row_bytes = 128;
constexpr int64_t pair_rows = 2 * block_rows;
/// The columns that an epilogue gets at a time.
constexpr int64_t slice_columns = 64;
constexpr int stages = 6;

/// The rows of a pair's tile.
struct RowTile {
  Value a_batch, b_batch;
  Value first, end;
  Value has_products = true;  ///< If not, the result is zeros.
};

struct Task {
  RowTile rows;
  Value row, column;  ///< Of this block's first element.
  Value steps;
};

struct Problem {
  Tensor a, b;
  std::optional<OperandScales> scales;
  Value batches, row_tiles;
  std::function<RowTile(const Value& batch, const Value& row_tile)> locate;
  std::function<void(const Value& acc, const ProductTile&, const RowTile&)> finish;
};

void launch_pairs(const Problem& p) {
  const DType input = p.a.dtype(), sum_type = is_float(input) || p.scales ? f32 : i32;
  // Two accumulators of 256 columns would leave no room for scales.
  const int64_t n = p.scales || choose(p.b.dim(2) <= 128) ? 128 : 256;
  const int64_t depth = row_bytes / size_of(input);
  const Value columns = cdiv(p.b.dim(2), n), per_batch = p.row_tiles * columns;

  launch({.grid = 2 * p.batches * per_batch, .cluster = 2}, [&] {
    const Pipeline ab = pipeline(
        stages, {shared({block_rows, depth}, input, "a"), shared({depth, n / 2}, input, "b")});
    const TensorMemory acc =
        tensor_memory({block_rows, 2 * n}, sum_type, {.pair = true, .name = "accumulator"});
    const Pipeline results = pipeline(2, {});  // Its stages are the halves of `acc`.
    const Barriers both_full(stages, 2, "both full");
    const BlockQueue queue(p.scales ? 10 : 6);
    const auto for_each_task = [&](const std::function<void(const Task&)>& body) {
      queue.for_each([&](const Value& block) {
        const auto [i, j] = banded_tile(block / 2 % per_batch, p.row_tiles, columns);
        const RowTile rows = p.locate(block / 2 / per_batch, i);
        body({rows, rows.first + cluster_rank() * block_rows, j * n,
              where(rows.has_products, cdiv(p.a.dim(2), depth), 0)});
      });
    };
    std::optional<BlockScales> ring_of_scales;
    const int64_t count = p.scales ? row_bytes / 16 * elements_in_16_bytes(p.scales->format) /
                                         scale_group(p.scales->format)
                                   : 0;
    if (p.scales)
      ring_of_scales = {p.scales->format,
                        tensor_memory({128, stages * count}, u32, {.name = "a's scales"}),
                        tensor_memory({128, stages * count}, u32, {.name = "b's scales"})};
    const auto scales_in = [&](const Value& slot) -> std::optional<BlockScales> {
      if (!p.scales) return std::nullopt;
      const Value first = slot * count;
      return BlockScales{p.scales->format, ring_of_scales->a.columns(first, count),
                         ring_of_scales->b.columns(first, count)};
    };

    role({.warps = 4, .name = "epilogue"}, [&] {
      for_each_task([&](const Task& task) {
        const Stage half = results.consume();
        for (Value first : range(0, n, slice_columns)) {
          const Value slice = load(acc.columns(half.index() * n + first, slice_columns));
          p.finish(where(task.steps > 0, slice, 0),
                   {slice.shape(), task.rows.a_batch, task.row, task.column + first}, task.rows);
        }
        half.release();
      });
    });
    if (p.scales)
      role({.warps = 4, .name = "scales"}, [&] {
        for_each_task([&](const Task& task) {
          for (Value k : range(task.steps)) {
            const Stage s = ab.produce();
            const BlockScales slot = *scales_in(s.index());
            store_scales(slot.a, p.scales->a.window({block_rows, count}, {task.row, k * count}));
            store_scales(slot.b, p.scales->b.window({n, count}, {task.column, k * count}));
            s.commit();
          }
        });
      });
    role({.warps = 1, .name = "products"}, [&] {
      const Value leads = cluster_rank() == 0;
      for_each_task([&](const Task& task) {
        const Stage half = results.produce();
        for (Value k : range(task.steps)) {
          const Stage s = ab.consume();
          both_full[s.index()].arrive_in(0);
          for (auto _ : when(leads)) {
            both_full[s.index()].wait(s.parity());
            start_mma(s[0], s[1], acc.columns(half.index() * n, n),
                      {.keep = k > 0, .scales = scales_in(s.index())});
            s.release_after_products();
          }
        }
        for (auto _ : when(leads)) half.commit_after_products();
      });
    });
    role({.warps = 1, .name = "producer"}, [&] {
      for_each_task([&](const Task& task) {
        const Value column = task.column + cluster_rank() * (n / 2);
        for (Value k : range(task.steps)) {
          const Stage s = ab.produce();
          copy(p.a.window({block_rows, depth}, {task.rows.a_batch, task.row, k * depth}), s[0]);
          copy(p.b.window({depth, n / 2}, {task.rows.b_batch, k * depth, column}), s[1]);
        }
      });
    });
    queue.add_role();
  });
}

/// The group, first row and end of each tile of rows. The rows after the last end count as one more
/// group. Spare tiles are empty.
Tensor list_row_tiles(const Tensor& ends, const Value& all_rows, const Value& tiles) {
  constexpr int64_t width = 128;
  const Tensor list = workspace({3, tiles}, index_type());
  launch({.grid = cdiv(tiles, width), .warps = 4}, [&] {
    const Value number = block() * width + arange(width), none = zeros({width}, index_type());
    Var group = none + ends.dim(0), first = none, end = none, begin = 0, taken = 0;
    for (Value g : range(ends.dim(0) + 1)) {
      const Value given = where(g < ends.dim(0), load(ends[g]), all_rows);
      const Value stop = cast(given, index_type());
      const Value row = begin + (number - taken) * pair_rows, mine = number >= taken && row < stop;
      group = where(mine, g, group);
      first = where(mine, row, first);
      end = where(mine, stop, end);
      taken += cdiv(stop - begin, pair_rows);
      begin = stop;
    }
    for (int i = 0; const Value& field : Values{group, first, end})
      store(list.tile({width}, {i++, block()}), field);
  });
  return list;
}

}  // namespace

bool suits_paired_products(DType input, const Value& rows, const Value& columns,
                           const Value& depth) {
  constexpr int64_t short_depth = 2048, half_a_wave = 32 * pair_rows * 256;
  const bool has_type = is_integer(input) ? size_of(input) == 1 && target().tensor_memory_integers
                                          : size_of(input) <= 2 || input == tf32;
  return target().tensor_memory && has_type &&
         choose(rows > block_rows &&
                (depth <= short_depth || cast(rows, i64) * columns >= half_a_wave));
}

void paired_gemm(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
                 const std::optional<OperandScales>& scales) {
  launch_pairs(
      {a, b, scales, a.dim(0), cdiv(a.dim(1), pair_rows),
       [&](const Value& batch, const Value& tile) {
         return RowTile{batch, batch, tile * pair_rows, a.dim(1)};
       },
       [&](const Value& acc, const ProductTile& tile, const RowTile&) { epilogue(acc, tile); }});
}

void paired_grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& ends, const Tensor& c) {
  const Value tiles = cdiv(c.dim(0), pair_rows) + b.dim(0);
  const Tensor list = list_row_tiles(ends, c.dim(0), tiles);
  launch_pairs({a.expand_dims(0), b, std::nullopt, 1, tiles,
                [&](const Value&, const Value& tile) {
                  const Value group = load(list[0][tile]);
                  return RowTile{0, group, load(list[1][tile]), load(list[2][tile]),
                                 group < b.dim(0)};
                },
                [&](const Value& acc, const ProductTile& tile, const RowTile& rows) {
                  store(tile.of(c.slice(0, 0, rows.end).expand_dims(0)), cast(acc, c.dtype()));
                }});
}

}  // namespace kiln::kernels
