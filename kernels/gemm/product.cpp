#include "kernels/gemm/product.h"

#include "kernels/map.h"

namespace kiln::kernels {
namespace {

LaunchOptions options_for(const Tiling& t, const Value& blocks) {
  // Where threads copy for themselves, the assembler knows best how many blocks to leave room for.
  return {blocks, t.warps, t.cluster, target().register_budgets ? t.occupancy : 0, t.stages};
}

}  // namespace

void launch_blocks(const Tiling& t, const Value& rows, const Value& columns,
                   const std::function<void()>& body, Location where) {
  const Value tiles = cdiv(rows, t.cluster) * t.cluster * columns;
  launch(options_for(t, minimum(resident_blocks(), tiles)), body, where);
}

void launch_product(const Tiling& t, const Workload& load, const TileProduct& product_of,
                    const Epilogue& epilogue, Location where) {
  const TileScheduler tiles(t, load.batches, load.m, load.n, load.k, sum_type(load.input),
                            epilogue);
  LaunchOptions options = options_for(t, tiles.grid());
  options.dependent = t.split;
  const auto body = [&] {
    // Started early, the blocks that add the parts up would crowd onto the first idle SMs.
    if (t.split) wait_for_previous_launch();
    for (const TileWork& work : tiles.my_work()) tiles.deliver(work, product_of(work));
  };
  launch(options, body, where);
  tiles.finish(where);
}

Epilogue store_to(const Tensor& c) {
  return [all = c.rank() == 2 ? c.expand_dims(0) : c](const Value& acc, const ProductTile& tile) {
    store(tile.of(all), cast(acc, all.dtype()));
  };
}

Tensor in_aligned_rows(const Tensor& tensor) {
  if (tensor.is_contiguous(-1) && suits_async_copies(tensor)) return tensor;
  const Tensor copy = aligned_workspace(tensor.shape(), tensor.dtype());
  map_elements({tensor}, {copy}, [](const Values& same) { return same; });
  return copy;
}

}  // namespace kiln::kernels
