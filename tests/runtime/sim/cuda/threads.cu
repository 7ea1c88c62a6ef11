// Plain CUDA: threads, blocks and their barriers.
#include "twins.cuh"

enum class Fault {
  none,
  no_barrier,
  no_second_barrier,
  no_warp_barrier,
  plain_increment,
  block_scope_atomic,
  no_edge_mask,
  halo_too_wide,
  local_overrun,
  odd_vector,
  half_filled,
  divergent_barrier,
  counts_disagree,
  no_release_fence,
  waits_for_later_block,
};
using enum Fault;

KERNEL(reverse) {
  __shared__ int tile[128];
  const int t = threadIdx.x;
  tile[t] = in[t];  // finds: no_barrier
  if (fault != no_barrier) __syncthreads();
  out[t] = tile[127 - t];  // finds: no_barrier
}
RIGHT(reverse)
PLANT(reverse, no_barrier)

KERNEL(square) {
  __shared__ int a[16][16], b[16][16];
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  const int row = blockIdx.x / 4 * 16 + y, column = blockIdx.x % 4 * 16 + x;
  int sum = 0;
  for (int k = 0; k < 64; k += 16) {
    // finds: no_second_barrier
    a[y][x] = in[row * 64 + k + x], b[y][x] = in[(k + y) * 64 + column];
    __syncthreads();
    for (int i = 0; i < 16; ++i) sum += a[y][i] * b[i][x];  // finds: no_second_barrier
    if (fault != no_second_barrier) __syncthreads();
  }
  out[row * 64 + column] = sum;
}
RIGHT(square)
PLANT(square, no_second_barrier)

KERNEL(warp_sum) {
  __shared__ int sums[32];
  const int t = threadIdx.x;
  sums[t] = in[t];
  __syncwarp();
  for (int step = 16; step > 0; step /= 2) {
    if (t < step) sums[t] += sums[t + step];  // finds: no_warp_barrier
    if (fault != no_warp_barrier) __syncwarp();
  }
  if (t == 0) out[0] = sums[0];
}
RIGHT(warp_sum)
PLANT(warp_sum, no_warp_barrier)

KERNEL(histogram) {
  __shared__ int bins[8];
  const int t = threadIdx.x, value = in[blockIdx.x * blockDim.x + t];
  if (t < 8) bins[t] = 0;
  __syncthreads();
  if (fault == plain_increment)
    ++bins[value];  // finds: plain_increment
  else
    atomicAdd(&bins[value], 1);
  __syncthreads();
  if (t >= 8) return;
  if (fault == block_scope_atomic)
    atomicAdd_block(&out[t], bins[t]);  // finds: block_scope_atomic
  else
    atomicAdd(&out[t], bins[t]);
}
RIGHT(histogram)
PLANT(histogram, plain_increment)
PLANT(histogram, block_scope_atomic)

KERNEL(ragged_copy) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (fault == no_edge_mask || i < 4096) out[i] = in[i];  // finds: no_edge_mask
}
RIGHT(ragged_copy)
PLANT(ragged_copy, no_edge_mask)

KERNEL(stencil) {
  __shared__ int line[130], scale[128];
  const int t = threadIdx.x;
  for (int i = t; i < 130; i += 128) line[i] = in[i];
  scale[127 - t] = t;
  __syncthreads();
  const int reach = fault == halo_too_wide ? 3 : 2;
  out[t] = (line[t] + line[t + reach]) * scale[t];  // finds: halo_too_wide
}
RIGHT(stencil)
PLANT(stencil, halo_too_wide)

KERNEL(commonest) {
  int counts[8] = {};
  const int first = fault == local_overrun ? 1 : 0;
  for (int i = 0; i < 64; ++i) ++counts[in[threadIdx.x * 64 + i] + first];  // finds: local_overrun
  for (int count : counts) out[threadIdx.x] = max(out[threadIdx.x], count);
}
RIGHT(commonest)
PLANT(commonest, local_overrun)

KERNEL(vector_copy) {
  const int4* from = reinterpret_cast<const int4*>(in + (fault == odd_vector ? 2 : 4));
  reinterpret_cast<int4*>(out)[threadIdx.x] = from[threadIdx.x];  // finds: odd_vector
}
RIGHT(vector_copy)
PLANT(vector_copy, odd_vector)

KERNEL(padded_sum) {
  __shared__ int values[128];
  const int t = threadIdx.x;
  if (t < 100)
    values[t] = in[t];
  else if (fault != half_filled)
    values[t] = 0;
  __syncthreads();
  if (t < 64) out[t] = values[t] + values[t + 64];  // finds: half_filled
}
RIGHT(padded_sum)
PLANT(padded_sum, half_filled)

KERNEL(swap_halves) {
  __shared__ int tile[64];
  const int t = threadIdx.x;
  tile[t] = in[t];
  if (fault != divergent_barrier || t < 48) __syncthreads();  // finds: divergent_barrier
  out[t] = tile[__shfl_xor_sync(~0U, t, 31) ^ 32];            // finds: divergent_barrier
}
RIGHT(swap_halves)
PLANT(swap_halves, divergent_barrier)

KERNEL(hand_over) {
  __shared__ int slot[32];
  const int lane = threadIdx.x % 32;
  constexpr int count = fault == counts_disagree ? 96 : 64;
  for (int i = 0; i < 4; ++i) {
    if (threadIdx.x < 32) {
      if (i > 0) asm volatile("bar.sync 2, 64;" ::: "memory");
      slot[lane] = in[32 * i + lane];
      asm volatile("bar.arrive 1, 64;" ::: "memory");  // finds: counts_disagree
    } else {
      asm volatile("bar.sync 1, %0;" ::"n"(count) : "memory");  // finds: counts_disagree
      out[32 * i + lane] = slot[lane];
      asm volatile("bar.arrive 2, 64;" ::: "memory");
    }
  }
}
RIGHT(hand_over)
PLANT(hand_over, counts_disagree)

// The last block to finish adds up the others' sums. out[1] counts blocks; their sums follow it.
KERNEL(last_block_sum) {
  __shared__ bool is_last;
  const int sum = __reduce_add_sync(~0U, in[blockIdx.x * 32 + threadIdx.x]);
  if (threadIdx.x == 0) {
    out[2 + blockIdx.x] = sum;  // finds: no_release_fence
    if (fault != no_release_fence) __threadfence();
    is_last = atomicAdd(&out[1], 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  const int total = __reduce_add_sync(~0U, out[2 + threadIdx.x]);  // finds: no_release_fence
  if (threadIdx.x == 0) out[0] = total;
}
RIGHT(last_block_sum)
PLANT(last_block_sum, no_release_fence)

// A running sum from block to block. Flags start at out[2048], and out[4095] hands out tickets.
KERNEL(chained_sum) {
  if (threadIdx.x != 0) return;
  const int ticket = atomicAdd(&out[4095], 1);
  const int turn = fault == waits_for_later_block ? gridDim.x - 1 - ticket : ticket;
  volatile int* flags = out + 2048;
  while (turn > 0 && flags[turn - 1] == 0) __nanosleep(20);  // finds: waits_for_later_block
  __threadfence();
  out[turn] = in[turn] + (turn > 0 ? out[turn - 1] : 0);
  __threadfence();
  flags[turn] = 1;
}
RIGHT(chained_sum)
PLANT(chained_sum, waits_for_later_block)

// The lanes of one warp take turns at a lock.
KERNEL(locked_sum) {
  while (atomicCAS(&out[1], 0, 1) != 0) continue;
  __threadfence();
  out[0] += in[blockIdx.x * blockDim.x + threadIdx.x];
  __threadfence();
  atomicExch(&out[1], 0);
}
RIGHT(locked_sum)

// Padding is copied and masked, and several threads write one value.
KERNEL(harmless_idioms) {
  __shared__ short values[64];
  __shared__ int pairs[32], any_seven;
  const int t = threadIdx.x;
  if (t < 41) values[t] = in[t];
  if (t == 0) any_seven = 0;
  __syncthreads();
  if (t < 32) pairs[t] = reinterpret_cast<volatile int*>(values)[t];
  if (in[t] == 7) any_seven = 1;
  __syncthreads();
  const int value = reinterpret_cast<volatile int*>(pairs)[t / 2] >> (t % 2 * 16) & 0xFFFF;
  out[t] = (t < 41 ? value : 0) + 100 * any_seven;
}
RIGHT(harmless_idioms)

struct Span {
  long long low, high;
};
__constant__ int weights[8] = {3, 1, 4, 1, 5, 9, 2, 6};
__device__ __noinline__ Span widen(Span span, int by) { return {span.low - by, span.high + by}; }
__device__ __noinline__ int twice(int x) { return widen({x, x}, x).high; }
__device__ __noinline__ int weighed(int x) { return weights[x]; }
__device__ int (*const functions[])(int) = {twice, weighed};

KERNEL(calls) {
  const int t = threadIdx.x;
  const Span span = widen({in[t], 10}, t);
  out[t] = functions[t % 2](in[t]) + (span.high - span.low);
}
RIGHT(calls)

// sin of a huge angle takes libdevice's slow path, with its tables and carry chains.
KERNEL(mathematics) {
  const int t = threadIdx.x;
  const double x = in[t] + t / 64.0;
  const float y = x;
  out[t] = lrint(1e4 * (sin(x * 0x1p70) + pow(x, 1.5) + erf(x - 3) + log1p(x)));
  out[64 + t] = lrintf(1e2F * (cosf(y * 0x1p40F) + expf(y / 4) + tanhf(y - 3) + 1 / sqrtf(y + 1)));
}
RIGHT(mathematics)
