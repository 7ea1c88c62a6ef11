#include "kernels/gemm/blocking.h"

#include <algorithm>
#include <numeric>

#include "kernels/map.h"

namespace kiln::kernels {

namespace {

/// Roughly the cycles until the last tile is stored, with constants from an H200.
Value cost_of(const Blocking& t, const Workload& load) {
  const int64_t area = t.m * t.n, store = 300 + area / 16;
  // Rows that straddle L2's lines take more requests.
  const Value fetch = (t.m * load.row_cost + t.n * load.column_cost / t.cluster) *
                      where(load.k % load.unit == 0, 10, 17) / 100;
  // The card is limited by power, so data costs time even while it is hidden.
  const Value step = maximum(area / 32, fetch) + (t.m + t.n) / 8;
  const Value tiles =
      (cast(cdiv(load.m, t.m * t.cluster), i64) + load.groups / 2) * cdiv(load.n, t.n);
  const bool in_turn = t.warps == 4 && target().wgmma;
  const Value tile = cdiv(load.k, load.unit) * cast(step, i64) + (in_turn ? 150 : store);
  const int64_t units = typical_sms / t.cluster,
                once = (in_turn ? 2 * store : 0) + (t.cluster > 1 ? 600 : 0);
  if (!t.split) return cdiv(tiles, units) * tile + once;
  // Blocks that start at different steps share less in L2, and a second launch adds their parts.
  const Value rest = tiles % units;
  return tiles / units * tile + rest * tile * where(2 * rest > units, 3, 2) / (2 * units) + once +
         4500 + area / 3;
}

}  // namespace

Blocking choose_blocking(const std::vector<Blocking>& choices, const Workload& load,
                         std::string_view name) {
  const int64_t count = std::ssize(choices);
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  const bool may_split = !batch_invariant();
  if (const int64_t tuned = tunable(name, numbers, -1); tuned >= 0) return choices.at(tuned);

  std::erase_if(numbers, [&](int64_t i) { return choices[i].split && !may_split; });
  // The cost and the number in one key, so that a variant needs few comparisons.
  Value least = std::numeric_limits<int64_t>::max();
  for (const int64_t number : numbers)
    least = minimum(least, cost_of(choices[number], load) * count + number);
  return choices[*std::ranges::partition_point(
      numbers.begin(), numbers.end() - 1, [&](int64_t i) { return !choose(least % count <= i); })];
}

Tensor in_aligned_rows(const Tensor& tensor) {
  if (tensor.is_contiguous(-1) && suits_async_copies(tensor)) return tensor;
  const Tensor copy = aligned_workspace(tensor.shape(), tensor.dtype());
  map_elements({tensor}, {copy}, [](const Values& same) { return same; });
  return copy;
}

void launch_blocks(const Blocking& blocking, const Value& rows, const Value& columns,
                   const std::function<void()>& body, Location where) {
  const Value tiles = cdiv(rows, blocking.cluster) * blocking.cluster * columns;
  launch({.grid = minimum(resident_blocks(), tiles),
          .warps = blocking.warps,
          .cluster = blocking.cluster,
          .occupancy = blocking.occupancy},
         body, where);
}

void launch_product(const Blocking& t, const Tensor& c, const Value& depth,
                    const TileProduct& product_of, Location where) {
  if (!t.split) {
    const Value rows = cdiv(c.dim(0), t.m), columns = cdiv(c.dim(1), t.n);
    const auto body = [&] {
      for (auto [i, j] : my_tiles(rows, columns))
        store(c.tile({t.m, t.n}, {i, j}), cast(product_of(i, j, 0, cdiv(depth, t.k)), c.dtype()));
    };
    return launch_blocks(t, rows, columns, body, where);
  }
  const TileScheduler tiles({.m = t.m, .n = t.n, .k = t.k, .cluster = t.cluster, .split = true}, 1,
                            c.dim(0), c.dim(1), depth, f32,
                            [&](const Value& acc, const ProductTile& tile) {
                              store(tile.of(c.expand_dims(0)), cast(acc, c.dtype()));
                            });
  const auto body = [&] {
    // Started early, the blocks that add the parts up would crowd onto the first idle SMs.
    wait_for_previous_launch();
    for (const TileWork& w : tiles.my_work())
      tiles.deliver(w, product_of(w.row, w.column, w.first_step, w.end_step));
  };
  launch({.grid = tiles.grid(), .warps = t.warps, .cluster = t.cluster, .dependent = true}, body,
         where);
  tiles.finish(where);
}

}  // namespace kiln::kernels
