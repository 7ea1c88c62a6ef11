#include "kernels/gemm.h"

#include "kernels/gemm/paired.h"
#include "kernels/map.h"

namespace kiln::kernels {
namespace {

/// x[batches, rows, K], copied if asynchronous copies or tensor cores cannot read it as it is.
Tensor readable(const Tensor& x, DType input) {
  const bool reads_shared = target().wgmma || target().tensor_memory;
  const bool any_order = !reads_shared || input == f32 || (size_of(input) > 1 && input != tf32);
  const bool along_k = !any_order || !x.is_contiguous(1);
  if (x.dtype() == input && suits_async_copies(x) && x.is_contiguous(along_k ? 2 : 1)) return x;
  const Tensor from = along_k ? x : x.transpose();
  const Tensor to = workspace({from.dim(0), from.dim(1), cdiv(from.dim(2), 64) * 64}, input)
                        .slice(2, 0, from.dim(2));
  map_elements({from}, {to}, [](const Values& v) { return v; });
  return along_k ? to : to.transpose();
}

DType sum_type(DType input) { return size_of(input) == 8 ? input : is_float(input) ? f32 : i32; }

/// Without register budgets, a producer's warps would take registers from the accumulators.
void multiply_without_roles(const Tensor& a, const Tensor& b, const Tiling& t,
                            const TileScheduler& tiles) {
  launch({.grid = tiles.grid(), .warps = t.warps, .stages = t.stages}, [&] {
    for (const TileWork& w : tiles.my_work()) {
      Var acc = zeros({t.m, t.n}, sum_type(a.dtype()));
      for (Value k : range(w.first_step, w.end_step))
        acc = mma(a.tile({t.m, t.k}, {w.batch, w.row, k}),
                  b.tile({t.k, t.n}, {w.batch, k, w.column}), acc);
      tiles.deliver(w, acc);
    }
  });
}

void multiply(const Tensor& a, const Tensor& b, const Tiling& t, const TileScheduler& tiles) {
  const DType input = a.dtype();
  // Light blocks have registers to spare.
  const RoleRegisters budget =
      t.occupancy > 1
          ? RoleRegisters()
          : share_registers(target(), t.warps * t.copies, t.m * t.n / (int64_t{32} * t.warps));
  // Small tiles are for products that read `b` about once, which should not push `a` out of L2.
  const Cache once = t.m == 64 || t.n <= 64 ? Cache::streaming : Cache::standard;
  launch({.grid = tiles.grid(), .cluster = t.cluster, .occupancy = t.occupancy, .dependent = true},
         [&] {
           const Pipeline ab =
               pipeline(t.stages, {shared({t.m, t.k}, input, "a"), shared({t.k, t.n}, input, "b")},
                        {.in_turn = true});
           Turns turns(t.copies);
           role({t.warps, budget.consumer, t.copies, "consumer"}, [&] {
             wait_for_previous_launch();
             // The blocks that add parts up would all crowd onto the first idle SMs.
             if (!t.split) start_next_launch();
             for (const TileWork& w : tiles.my_work()) {
               Var acc = zeros({t.m, t.n}, sum_type(input));
               ab.skip(w.skipped_steps);
               turns.take();
               for ([[maybe_unused]] Value k : range(w.first_step, w.end_step)) {
                 const Stage s = ab.consume();
                 acc = mma_async(s[0], s[1], acc);
                 s.release_after(acc);
               }
               turns.pass();
               tiles.deliver(w, wait(acc));
             }
           });
           role({budget.producer ? 4 : 1, budget.producer, 1, "producer"}, [&] {
             for (const TileWork& w : tiles.my_work()) {
               // Only now, so that the first tile is found while the previous launch ends.
               wait_for_previous_launch();
               for (Value k : range(w.first_step, w.end_step)) {
                 const Stage s = ab.produce();
                 copy(a.tile({t.m, t.k}, {w.batch, w.row, k}), s[0],
                      {.multicast = t.blocks_along(ClusterAxis::n) > 1,
                       .cache = t.transposed ? once : Cache::standard});
                 copy(b.tile({t.k, t.n}, {w.batch, k, w.column}), s[1],
                      {.multicast = t.blocks_along(ClusterAxis::m) > 1,
                       .cache = t.transposed ? Cache::standard : once});
               }
             }
           });
         });
}

}  // namespace

void gemm(Tensor a, Tensor b, DType input, const Epilogue& epilogue, bool mixes_columns) {
  const Value batches = broadcast_shapes({a.dim(0)}, {b.dim(0)})[0], depth = a.dim(2);
  a = readable(a, input).broadcast_to({batches, a.dim(1), depth});
  b = readable(b.transpose(), input).transpose().broadcast_to({batches, b.dim(1), b.dim(2)});
  if (!batch_invariant() && suits_paired_products(input, a.dim(1), b.dim(2) * batches, depth))
    return paired_gemm(a, b, epilogue);
  const Tiling t = choose_product_tiling(a.dim(1), b.dim(2), depth, input,
                                         {.turns = true,
                                          .split = true,
                                          .transposed = true,
                                          .batches = batches,
                                          .mixes_columns = mixes_columns,
                                          .any_cluster_axis = true,
                                          .a_along_k = a.is_contiguous(2),
                                          .b_along_k = b.is_contiguous(1)});
  const TileScheduler tiles(t, batches, a.dim(1), b.dim(2), depth, sum_type(input), epilogue);
  if (t.transposed) a = std::exchange(b, a.transpose()).transpose();
  (target().register_budgets ? multiply : multiply_without_roles)(a, b, t, tiles);
  tiles.finish();
}

}  // namespace kiln::kernels
