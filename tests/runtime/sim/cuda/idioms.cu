// What everyday CUDA does that a plain reading of happens-before would take for a fault, and the
// real faults that lie next to each.
#include "twins.cuh"

enum class Fault {
  none,
  first_block_resets,
  total_read_early,
  peeks_before_maximum,
  one_thread_fences,
  never_acquired,
  index_read_early,
  garbage_through_local,
  garbage_through_call,
  shuffles_from_exited,
  garbage_votes,
};
using enum Fault;

// The last block adds up the volatile sums and resets the counter, with no fence after its ticket.
KERNEL(reset_counter) {
  __shared__ bool is_last;
  volatile int* sums = out + 2;
  const int sum = __reduce_add_sync(~0U, in[blockIdx.x * 32 + threadIdx.x]);
  if (threadIdx.x == 0) {
    sums[blockIdx.x] = sum;
    __threadfence();
    const int ticket = atomicAdd(&out[1], 1);  // finds: first_block_resets
    is_last = ticket == (fault == first_block_resets ? 0 : gridDim.x - 1);
  }
  __syncthreads();
  if (!is_last) return;
  const int total = __reduce_add_sync(~0U, sums[threadIdx.x]);
  if (threadIdx.x == 0) *reinterpret_cast<int2*>(out) = {total, 0};  // finds: first_block_resets
}
RIGHT(reset_counter)
PLANT(reset_counter, first_block_resets)

// The thread that reads the total happens to run last, but its own addition tells it nothing.
KERNEL(shared_total) {
  __shared__ int total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  if (threadIdx.x % 32 == 0) atomicAdd(&total, in[threadIdx.x]);  // finds: total_read_early
  if (fault != total_read_early) __syncthreads();
  if (threadIdx.x == 96) out[0] = total;  // finds: total_read_early
}
RIGHT(shared_total)
PLANT(shared_total, total_read_early)

// An atomic made of a compare-and-swap starts from a plain load.
KERNEL(swap_loop) {
  const int value = in[blockIdx.x * blockDim.x + threadIdx.x];
  if (fault == peeks_before_maximum) {
    if (value > out[0]) atomicMax(out, value);  // finds: peeks_before_maximum
    return;
  }
  int old = *out, assumed;
  do {
    assumed = old;
    old = atomicCAS(out, assumed, assumed + value);
  } while (old != assumed);
}
RIGHT(swap_loop)
PLANT(swap_loop, peeks_before_maximum)

// All threads fence, and across a barrier from them one takes the ticket.
KERNEL(fenced_by_all) {
  __shared__ bool is_last;
  const int t = threadIdx.x, i = blockIdx.x * 64 + t;
  out[128 + i] = in[i];  // finds: one_thread_fences never_acquired
  if (fault != one_thread_fences || t == 0) __threadfence();
  __syncthreads();
  if (t == 0) is_last = atomicAdd(&out[64], 1) == gridDim.x - 1;
  __syncthreads();
  if (!is_last) return;
  if (fault != never_acquired) __threadfence();
  int sum = 0;
  // finds: one_thread_fences never_acquired
  for (int block = 0; block < gridDim.x; ++block) sum += out[128 + block * 64 + t];
  out[t] = sum;
}
RIGHT(fenced_by_all)
PLANT(fenced_by_all, one_thread_fences)
PLANT(fenced_by_all, never_acquired)

// The early read goes out of bounds before the write that it races with has run.
KERNEL(shared_indices) {
  __shared__ int indices[64];
  const int t = threadIdx.x;
  indices[t] = 2 * t;  // finds: index_read_early
  if (fault != index_read_early) __syncthreads();
  out[t] = in[indices[t ^ 32]];  // finds: index_read_early
}
RIGHT(shared_indices)
PLANT(shared_indices, index_read_early)

__device__ __noinline__ int2 swapped(int2 pair) { return {pair.y, pair.x}; }

// The last quarter of `tile` is never written, and is carried about without being used.
KERNEL(carried_padding) {
  __shared__ int tile[8][32];
  const int t = threadIdx.x;
  for (int i = 0; i < 6; ++i) tile[i][t] = in[32 * i + t];
  int own[8];
  // finds: garbage_through_local garbage_through_call
  for (int i = 0; i < 8; ++i) own[i] = *static_cast<volatile int*>(&tile[i][t]);
  const int2 pair = swapped({own[in[t] % (fault == garbage_through_local ? 8 : 6)], own[7]});
  // finds: garbage_through_local garbage_through_call
  out[t] = fault == garbage_through_call ? pair.x : pair.y;
}
RIGHT(carried_padding)
PLANT(carried_padding, garbage_through_local)
PLANT(carried_padding, garbage_through_call)

// Eight lanes reduce, and the upper ones read lanes that have gone.
KERNEL(partial_warp) {
  if (threadIdx.x >= 8) return;
  int sum = in[threadIdx.x];
  for (int step = fault == shuffles_from_exited ? 16 : 4; step > 0; step /= 2)
    sum += __shfl_down_sync(0xFF, sum, step);  // finds: shuffles_from_exited
  if (threadIdx.x == 0) out[0] = sum;
}
RIGHT(partial_warp)
PLANT(partial_warp, shuffles_from_exited)

KERNEL(masked_vote) {
  __shared__ int values[32];
  const int t = threadIdx.x;
  if (t < 20) values[t] = in[t];
  const int value = *static_cast<volatile int*>(&values[t]);  // finds: garbage_votes
  const int ayes = __ballot_sync(~0U, (fault == garbage_votes || t < 20) && value > 3);
  if (t == 0) out[0] = __popc(ayes);
}
RIGHT(masked_vote)
PLANT(masked_vote, garbage_votes)
