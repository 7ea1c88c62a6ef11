// More of what ordinary programs use, from recursion to a scan that looks back.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_pipeline.h>
#include <mma.h>

#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda/ptx>
#include <cuda/semaphore>
#include <new>

#include "twins.cuh"

#pragma nv_diag_suppress static_var_with_dynamic_init
namespace cg = cooperative_groups;

enum class Fault {
  none,
  counts_not_zeroed,
  never_released,
  read_before_acquire,
  relaxed_status,
  unfenced_update,
};
using enum Fault;

__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
struct Link {
  int value;
  const Link* previous;
};
__device__ __noinline__ int sum_of_chain(int n, const Link* previous) {
  const Link link{n, previous};
  if (n > 0) return sum_of_chain(n - 1, &link);
  int sum = 0;
  for (const Link* at = &link; at != nullptr; at = at->previous) sum += at->value;
  return sum;
}

KERNEL(recursion) {
  out[threadIdx.x] = fibonacci(in[threadIdx.x]) + 100 * sum_of_chain(in[threadIdx.x], nullptr);
}
RIGHT(recursion)

struct Triple {
  __device__ virtual int of(int x) const { return 3 * x; }
};
struct Square : Triple {
  __device__ int of(int x) const override { return x * x; }
};

KERNEL(virtual_calls) {
  alignas(Square) char storage[sizeof(Square)];
  const Triple* volatile function = threadIdx.x % 2 ? new (storage) Square : new (storage) Triple;
  out[threadIdx.x] = function->of(in[threadIdx.x]);
}
RIGHT(virtual_calls)

KERNEL(packed_bytes) {
  const auto pack = [&](int i) {
    return 30U * (in[i] | in[i + 1] << 8 | in[i + 2] << 16 | in[i + 3] << 24);
  };
  const int t = threadIdx.x;
  const unsigned a = pack(4 * t), b = pack(128 + 4 * t);
  out[t] = __vsadu4(a, b);
  out[32 + t] = __dp4a(a, b, 0U);
  out[64 + t] = __vsadu4(__vabsdiffu4(__vaddus4(a, b), 0), 0);
}
RIGHT(packed_bytes)

// Tiles of more than a warp go through reserved shared memory.
KERNEL(wide_tiles) {
  const auto tile = cg::tiled_partition<64>(cg::this_thread_block());
  const int before = cg::exclusive_scan(tile, in[threadIdx.x]);
  tile.sync();
  const int total = tile.shfl(before + in[threadIdx.x], 63);
  out[threadIdx.x] = 2 * cg::reduce(tile, in[threadIdx.x], cg::plus<int>()) - total;
}
RIGHT(wide_tiles)

KERNEL(compaction) {
  __shared__ int kept[128], count;
  __shared__ alignas(16) int staged[128];
  const int t = threadIdx.x;
  __pipeline_memcpy_async(&staged[t], &in[blockIdx.x * 128 + t], sizeof(int));
  __pipeline_commit();
  if (t == 0 && fault != counts_not_zeroed) count = 0;
  __pipeline_wait_prior(0);
  const int total = __syncthreads_count(staged[t] > 4);
  if (staged[t] > 4) {
    const cg::coalesced_group group = cg::coalesced_threads();
    int start = 0;
    if (group.thread_rank() == 0)
      start = atomicAdd(&count, group.size());  // finds: counts_not_zeroed
    kept[(group.shfl(start, 0) + group.thread_rank()) % 128] = staged[t];
  }
  __syncthreads();
  if (t < total) atomicAdd(&out[0], 1), atomicAdd(&out[1], kept[t]);
}
RIGHT(compaction)
PLANT(compaction, counts_not_zeroed)

KERNEL(cub_assortment) {
  using Sort = cub::BlockMergeSort<int, 128, 2>;
  using Heads = cub::BlockDiscontinuity<int, 128>;
  using Histogram = cub::BlockHistogram<int, 128, 2, 8>;
  using Store = cub::BlockStore<int, 128, 2, cub::BLOCK_STORE_TRANSPOSE>;
  using Reduce = cub::WarpReduce<float, 16>;
  __shared__ Sort::TempStorage sort;
  __shared__ Heads::TempStorage heads;
  __shared__ Histogram::TempStorage histogram;
  __shared__ Store::TempStorage store;
  __shared__ Reduce::TempStorage reduce[8];
  __shared__ unsigned bins[8];
  const int t = threadIdx.x;
  int keys[2] = {in[2 * t], in[2 * t + 1]}, flags[2];
  Heads(heads).FlagHeads(flags, keys, cuda::std::not_equal_to<>());
  Sort(sort).Sort(keys, cuda::std::less<>(), 256, 9);
  Store(store).Store(out, keys);
  __syncthreads();
  Store(store).Store(out + 256, flags);
  Histogram(histogram).Histogram(keys, bins);
  __syncthreads();
  if (t < 8) out[512 + t] = bins[t];
  const float largest = Reduce(reduce[t / 16]).Reduce(static_cast<float>(in[t]), cuda::maximum<>());
  if (t % 16 == 0) out[520 + t / 16] = largest;
}
RIGHT(cub_assortment)

__device__ cuda::binary_semaphore<cuda::thread_scope_device> turn(1);

KERNEL(semaphore_sum) {
  const int sum = __reduce_add_sync(~0U, in[blockIdx.x * 64 + threadIdx.x]);
  if (threadIdx.x % 32 != 0) return;
  const int early = fault == read_before_acquire ? out[0] : 0;     // finds: read_before_acquire
  turn.acquire();                                                  // finds: never_released
  out[0] = sum + (fault == read_before_acquire ? early : out[0]);  // finds: read_before_acquire
  if (fault != never_released) turn.release();
}
RIGHT(semaphore_sum)
PLANT(semaphore_sum, never_released)
PLANT(semaphore_sum, read_before_acquire)

KERNEL(split_roles) {
  __shared__ int tiles[2][32];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  const int t = threadIdx.x;
  auto pipeline =
      cuda::make_pipeline(cg::this_thread_block(), &state,
                          t < 32 ? cuda::pipeline_role::producer : cuda::pipeline_role::consumer);
  for (int i = 0; i < 8; ++i) {
    if (t < 32) {
      pipeline.producer_acquire();
      cuda::memcpy_async(&tiles[i % 2][t], &in[32 * i + t], sizeof(int), pipeline);
      pipeline.producer_commit();
    } else {
      pipeline.consumer_wait();
      out[32 * i + 63 - t] = tiles[i % 2][63 - t] + 1;
      pipeline.consumer_release();
    }
  }
}
RIGHT(split_roles)

template <int m, int n, int k, class Stored, class Sum, class Input = Stored>
__device__ int* multiply_corner(const int* in, int* out) {
  using namespace nvcuda::wmma;
  __shared__ alignas(32) Stored tile[32 * 32];
  __shared__ alignas(32) Sum result[m * n];
  for (int row = 0; row < 32; ++row) tile[row * 32 + threadIdx.x] = in[row * 64 + threadIdx.x];
  __syncwarp();
  fragment<matrix_a, m, n, k, Input, row_major> a;
  fragment<matrix_b, m, n, k, Input, col_major> b;
  fragment<accumulator, m, n, k, Sum> sum;
  fill_fragment(sum, 1);
  load_matrix_sync(a, tile, 32);
  load_matrix_sync(b, tile, 32);
  mma_sync(sum, a, b, sum);
  store_matrix_sync(result, sum, n, mem_row_major);
  __syncwarp();
  for (int i = threadIdx.x; i < m * n; i += 32) out[i] = result[i];
  return out + m * n;
}

KERNEL(wmma_shapes) {
  out = multiply_corner<32, 8, 16, __half, float>(in, out);
  out = multiply_corner<8, 32, 16, __nv_bfloat16, float>(in, out);
  out = multiply_corner<16, 16, 8, float, float, nvcuda::wmma::precision::tf32>(in, out);
  out = multiply_corner<16, 16, 16, signed char, int>(in, out);
  out = multiply_corner<8, 8, 4, double, double>(in, out);
  multiply_corner<16, 16, 16, __half, __half>(in, out);
}
RIGHT(wmma_shapes)

KERNEL(atomic_kinds) {
  struct Sums {
    double wide;
    unsigned long long whole;
    __half2 halves;
    unsigned bits, wrapped;
    cuda::atomic<short, cuda::thread_scope_device> largest;
    cuda::atomic<char, cuda::thread_scope_device> parity;
    float2 pair;
  };
  Sums& sums = *reinterpret_cast<Sums*>(out + 64);
  const int x = in[blockIdx.x * 64 + threadIdx.x];
  atomicAdd(&sums.wide, x);
  atomicAdd(&sums.whole, 2ULL * x << 32);
  atomicAdd(&sums.halves, __floats2half2_rn(0, x));
  sums.largest.fetch_max(x);
  atomicOr(&sums.bits, 1 << x);
  atomicInc(&sums.wrapped, 9);
  sums.parity.fetch_xor(x);
  atomicAdd(&sums.pair, make_float2(x, 2 * x));
  cg::this_grid().sync();
  if (blockIdx.x + threadIdx.x != 0) return;
  out[0] = sums.wide, out[1] = sums.whole >> 32, out[2] = sums.halves.y, out[3] = sums.largest;
  out[4] = sums.bits, out[5] = sums.wrapped, out[6] = sums.parity,
  out[7] = sums.pair.x + sums.pair.y;
}
RIGHT(atomic_kinds)

// Each block publishes its own sum, and then the sum of all up to it.
KERNEL(look_back) {
  using Scan = cub::BlockScan<int, 64>;
  using Status = cuda::atomic_ref<int, cuda::thread_scope_device>;
  __shared__ Scan::TempStorage storage;
  __shared__ int tile, before;
  int *statuses = out + 2048, *sums = out + 2560;
  constexpr auto order =
      fault == relaxed_status ? cuda::memory_order_relaxed : cuda::memory_order_acquire;
  if (threadIdx.x == 0) tile = atomicAdd(&out[4095], 1);
  __syncthreads();
  int value = in[tile * 64 + threadIdx.x], total;
  Scan(storage).InclusiveSum(value, value, total);
  if (threadIdx.x == 0) {
    sums[2 * tile] = total;
    Status(statuses[tile]).store(1, cuda::memory_order_release);
    before = 0;
    for (int other = tile - 1, status = 0; other >= 0 && status != 2; other -= status != 0)
      if ((status = Status(statuses[other]).load(order)) != 0)
        before += sums[2 * other + status - 1];  // finds: relaxed_status
    sums[2 * tile + 1] = before + total;
    Status(statuses[tile]).store(2, cuda::memory_order_release);
  }
  __syncthreads();
  out[tile * 64 + threadIdx.x] = before + value;
}
RIGHT(look_back)
PLANT(look_back, relaxed_status)

// Loads by bulk copy, updates in place, and adds the result to `out` by bulk reduction.
KERNEL(tensor_round_trip) {
  namespace ptx = cuda::ptx;
  __shared__ alignas(16) int tile[256];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  const int t = threadIdx.x;
  if (t == 0) init(&barrier, blockDim.x), ptx::fence_proxy_async(ptx::space_shared);
  __syncthreads();
  if (t == 0)
    cuda::device::memcpy_async_tx(tile, in, cuda::aligned_size_t<16>(sizeof tile), barrier);
  barrier.wait(t == 0 ? cuda::device::barrier_arrive_tx(barrier, 1, sizeof tile)
                      : barrier.arrive());
  out[t] = -tile[t];
  tile[t] *= 4;  // finds: unfenced_update
  if (fault != unfenced_update) ptx::fence_proxy_async(ptx::space_shared);
  ptx::fence_proxy_async(ptx::space_global);
  __syncthreads();
  if (t != 0) return;
  // finds: unfenced_update
  ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, out, tile, 1024);
  ptx::cp_async_bulk_commit_group();
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
}
RIGHT(tensor_round_trip)
PLANT(tensor_round_trip, unfenced_update)
