// CUB, libcu++, cooperative groups and the half types.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <mma.h>

#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>

#include "twins.cuh"

#pragma nv_diag_suppress static_var_with_dynamic_init
namespace cg = cooperative_groups;

enum class Fault {
  none,
  storage_reused,
  one_arrival_short,
  no_consumer_wait,
  no_grid_sync,
  relaxed_flag,
  peer_not_started,
  peer_has_exited,
};
using enum Fault;

KERNEL(cub_scans) {
  using Scan = cub::BlockScan<int, 128, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int value = in[threadIdx.x];
  Scan(storage).InclusiveSum(value, value);
  if (fault != storage_reused) __syncthreads();
  Scan(storage).InclusiveSum(value, value);  // finds: storage_reused
  out[threadIdx.x] = value;
}
RIGHT(cub_scans)
PLANT(cub_scans, storage_reused)

KERNEL(cub_sort) {
  using Load = cub::BlockLoad<int, 64, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<int, 64, 4>;
  using Reduce = cub::BlockReduce<int, 64>;
  __shared__ union {
    Load::TempStorage load;
    Sort::TempStorage sort;
    Reduce::TempStorage reduce;
  } storage;
  int keys[4];
  Load(storage.load).Load(in, keys, 250, 9);
  __syncthreads();
  Sort(storage.sort).Sort(keys);
  __syncthreads();
  for (int i = 0; i < 4; ++i) out[4 * threadIdx.x + i] = keys[i];
  const int total = Reduce(storage.reduce).Sum(keys[0], 10);
  if (threadIdx.x == 0) out[256] = total;
}
RIGHT(cub_sort)

KERNEL(barrier_copy) {
  __shared__ alignas(16) int tile[128];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  const cg::thread_block block = cg::this_thread_block();
  if (threadIdx.x == 0) init(&barrier, fault == one_arrival_short ? 129 : 128);
  block.sync();
  for (int i = 0; i < 512; i += 128) {
    if (i % 256 == 0)
      cuda::memcpy_async(block, tile, in + i, cuda::aligned_size_t<16>(sizeof tile), barrier);
    else
      cuda::memcpy_async(block, tile, in + i, cuda::aligned_size_t<4>(sizeof tile), barrier);
    barrier.arrive_and_wait();  // finds: one_arrival_short
    out[i + threadIdx.x] = tile[127 - threadIdx.x];
    barrier.arrive_and_wait();
  }
}
RIGHT(barrier_copy)
PLANT(barrier_copy, one_arrival_short)

KERNEL(pipelined_copy) {
  __shared__ int tiles[2][128];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  const cg::thread_block block = cg::this_thread_block();
  auto pipeline = cuda::make_pipeline(block, &state);
  for (int i = 0, fetched = 0; i < 4; ++i) {
    for (; fetched < min(i + 2, 4); ++fetched) {
      pipeline.producer_acquire();
      cuda::memcpy_async(block, tiles[fetched % 2], in + 128 * fetched, 512, pipeline);
      pipeline.producer_commit();
    }
    if (fault != no_consumer_wait) pipeline.consumer_wait();
    out[128 * i + threadIdx.x] = tiles[i % 2][127 - threadIdx.x];  // finds: no_consumer_wait
    pipeline.consumer_release();
  }
}
RIGHT(pipelined_copy)
PLANT(pipelined_copy, no_consumer_wait)

KERNEL(group_sums) {
  __shared__ int tile[64];
  const cg::thread_block block = cg::this_thread_block();
  cg::memcpy_async(block, tile, in, sizeof tile);
  cg::wait(block);
  const auto eight = cg::tiled_partition<8>(block);
  const int value = tile[63 - threadIdx.x];
  out[threadIdx.x] = cg::reduce(eight, value, cg::plus<int>());
  const auto alike = cg::labeled_partition(cg::tiled_partition<32>(block), value);
  out[64 + threadIdx.x] = alike.size();
}
RIGHT(group_sums)

KERNEL(grid_reverse) {
  const cg::grid_group grid = cg::this_grid();
  const int i = grid.thread_rank(), count = grid.size();
  out[count + i] = in[i];  // finds: no_grid_sync
  if (fault != no_grid_sync) grid.sync();
  out[i] = out[2 * count - 1 - i];  // finds: no_grid_sync
}
RIGHT(grid_reverse)
PLANT(grid_reverse, no_grid_sync)

KERNEL(message) {
  cuda::atomic_ref<int, cuda::thread_scope_device> flag(out[128]);
  const int t = threadIdx.x;
  if (blockIdx.x == 1) {
    out[64 + t] = in[t];  // finds: relaxed_flag
    __syncthreads();
    if (t == 0)
      flag.store(1,
                 fault == relaxed_flag ? cuda::memory_order_relaxed : cuda::memory_order_release);
  } else {
    if (t == 0) flag.wait(0, cuda::memory_order_acquire);
    __syncthreads();
    out[t] = out[127 - t];  // finds: relaxed_flag
  }
}
RIGHT(message)
PLANT(message, relaxed_flag)

KERNEL(cluster_exchange) {
  __shared__ int mail[64];
  const cg::cluster_group cluster = cg::this_cluster();
  const int t = threadIdx.x, i = blockIdx.x * 64 + t;
  int* theirs = cluster.map_shared_rank(mail, cluster.block_rank() ^ 1);
  if (fault != peer_not_started) cluster.sync();
  theirs[t] = in[i];  // finds: peer_not_started
  cluster.sync();
  out[i] = 10 * mail[t] + theirs[63 - t];  // finds: peer_has_exited
  if (fault != peer_has_exited) cluster.sync();
}
RIGHT(cluster_exchange, __cluster_dims__(2))
PLANT(cluster_exchange, peer_not_started, __cluster_dims__(2))
PLANT(cluster_exchange, peer_has_exited, __cluster_dims__(2))

KERNEL(narrow_floats) {
  const int t = threadIdx.x;
  const __half2 h = __floats2half2_rn(in[t], in[t + 64]);
  const __nv_bfloat162 b =
      __float22bfloat162_rn(__half22float2(__hfma2(h, h, __lowhigh2highlow(h))));
  const __nv_bfloat16 larger = __hmax(b.x, b.y);
  out[t] = __bfloat162int_rn(larger) + 100 * static_cast<int>(__nv_fp8_e4m3(in[t] + 16.0F));
}
RIGHT(narrow_floats)

KERNEL(wmma_square) {
  using namespace nvcuda::wmma;
  __shared__ alignas(32) __half tile[64 * 64];
  __shared__ alignas(32) float result[64 * 64];
  for (int i = threadIdx.x; i < 4096; i += 512) tile[i] = in[i];
  __syncthreads();
  const int row = threadIdx.x / 128 * 16, column = threadIdx.x / 32 % 4 * 16;
  fragment<matrix_a, 16, 16, 16, __half, row_major> a;
  fragment<matrix_b, 16, 16, 16, __half, row_major> b;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  for (int k = 0; k < 64; k += 16) {
    load_matrix_sync(a, tile + row * 64 + k, 64);
    load_matrix_sync(b, tile + k * 64 + column, 64);
    mma_sync(sum, a, b, sum);
  }
  store_matrix_sync(result + column * 64 + row, sum, 64, mem_col_major);
  __syncthreads();
  for (int i = threadIdx.x; i < 4096; i += 512) out[i] = result[i % 64 * 64 + i / 64];
}
RIGHT(wmma_square)
