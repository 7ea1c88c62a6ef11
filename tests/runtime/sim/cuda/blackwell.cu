// Inline PTX for sm_100a: tensor memory, tcgen05 and cluster launch control.
#include <cuda_fp16.h>

#include "barriers.cuh"
#include "twins.cuh"

enum class Fault {
  none,
  read_before_commit_lands,
  no_thread_fence,
  wrong_quarter,
  adds_to_garbage,
  freed_while_loading,
  never_freed,
  peer_not_ready,
  answer_overwritten,
};
using enum Fault;

/// Copies rows of 16 numbers into a K-major operand.
INLINE void fill(__half* tile, const int* rows, int count) {
  for (int i = threadIdx.x; i < count * 16; i += 128)
    tile[i / 128 * 128 + i / 8 % 2 * 64 + i / 16 % 8 * 8 + i % 8] = rows[i];
  PTX("fence.proxy.async;");
}
INLINE uint64_t descriptor(const void* tile) {
  return (at(tile) & 0x3FFFF) >> 4 | 8ULL << 16 | 16ULL << 32 | 1ULL << 46;
}
/// f16 times f16 into f32, with N = 16.
INLINE uint32_t shape(int m) { return 1 << 4 | 2 << 17 | m / 16 << 24; }
INLINE void write_row(int* row, uint32_t cells) {
  for (int i = 0; i < 16; i += 2) {
    float x, y;
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x2.b32 {%0, %1}, [%2];"
                 : "=f"(x), "=f"(y)
                 : "r"(cells + i));
    row[i] = x, row[i + 1] = y;
  }
}

// The products of 128 rows of 16 with the first 16 of them.
KERNEL(tensor_cores) {
  __shared__ alignas(128) __half tile[128 * 16];
  __shared__ uint64_t done;
  __shared__ uint32_t cells;
  const int t = threadIdx.x;
  if (t < 32) {
    // finds: never_freed
    PTX("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;", "r"(at(&cells)));
  }
  if (t == 0) init(done, 1);
  fill(tile, in, 128);
  __syncthreads();
  if (t == 0) {
    // finds: read_before_commit_lands no_thread_fence adds_to_garbage
    PTX("tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %1, %2, %3;", "r"(cells),
        "l"(descriptor(tile)), "r"(shape(128)), "n"(int{fault == adds_to_garbage}));
    PTX("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];",
        "r"(at(&done)));
  }
  if (fault != read_before_commit_lands) wait(done, 0);
  __syncthreads();
  if (fault != no_thread_fence) PTX("tcgen05.fence::after_thread_sync;");
  // finds: read_before_commit_lands no_thread_fence wrong_quarter freed_while_loading
  write_row(out + 16 * t, cells + (fault == wrong_quarter ? 0 : t / 32 * 32 << 16));
  if (fault != freed_while_loading) PTX("tcgen05.wait::ld.sync.aligned;");
  PTX("tcgen05.fence::before_thread_sync;");
  __syncthreads();
  if (t >= 32 || fault == never_freed) return;
  // finds: freed_while_loading
  PTX("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;", "r"(cells));
}
RIGHT(tensor_cores)
PLANT(tensor_cores, read_before_commit_lands)
PLANT(tensor_cores, no_thread_fence)
PLANT(tensor_cores, wrong_quarter)
PLANT(tensor_cores, adds_to_garbage)
PLANT(tensor_cores, freed_while_loading)
PLANT(tensor_cores, never_freed)

// The same for 256 rows. Each block of a pair holds half of A and half of B.
KERNEL(paired_tensor_cores) {
  __shared__ alignas(128) __half a[128 * 16], b[8 * 16];
  __shared__ uint64_t done;
  __shared__ uint32_t cells;
  const int t = threadIdx.x, rank = blockIdx.x;
  if (t < 32)
    PTX("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], 32;", "r"(at(&cells)));
  if (t == 0) init(done, 1);
  fill(a, in + rank * 128 * 16, 128);
  if (fault == peer_not_ready) PTX("barrier.cluster.arrive; barrier.cluster.wait;");
  fill(b, in + rank * 8 * 16, 8);  // finds: peer_not_ready
  __syncthreads();
  if (fault != peer_not_ready) PTX("barrier.cluster.arrive; barrier.cluster.wait;");
  if (t == 0 && rank == 0) {
    // finds: peer_not_ready
    PTX("tcgen05.mma.cta_group::2.kind::f16 [%0], %1, %2, %3, 0;", "r"(cells), "l"(descriptor(a)),
        "l"(descriptor(b)), "r"(shape(256)));
    PTX("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
        " [%0], %1;",
        "r"(at(&done)), "h"(uint16_t{3}));
  }
  wait(done, 0);
  PTX("tcgen05.fence::after_thread_sync;");
  write_row(out + 16 * (128 * rank + t), cells + (t / 32 * 32 << 16));
  PTX("tcgen05.wait::ld.sync.aligned; tcgen05.fence::before_thread_sync;");
  PTX("barrier.cluster.arrive; barrier.cluster.wait;");
  if (t < 32) PTX("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, 32;", "r"(cells));
}
RIGHT(paired_tensor_cores, __cluster_dims__(2))
PLANT(paired_tensor_cores, peer_not_ready, __cluster_dims__(2))

// Each block does the work of every block that it can cancel. Work done twice would show.
KERNEL(stolen_blocks) {
  __shared__ uint4 answer;
  __shared__ uint64_t answered;
  const int t = threadIdx.x;
  if (t == 0) init(answered, 1);
  __syncthreads();
  for (int block = blockIdx.x, phase = 0, more = 1; more != 0; phase ^= 1) {
    if (t == 0) {
      expect(answered, sizeof answer);
      // finds: answer_overwritten
      PTX("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
          " [%0], [%1];",
          "r"(at(&answer)), "r"(at(&answered)));
    }
    if (t < 8) atomicAdd(&out[block * 8 + t], 2 * in[block * 8 + t]);
    wait(answered, phase);
    asm volatile(
        "{ .reg .b128 answer; .reg .pred more; ld.shared.b128 answer, [%2];"
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 more, answer;"
        "@more clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, answer;"
        "selp.u32 %1, 1, 0, more; }"
        : "+r"(block), "=r"(more)
        : "r"(at(&answer))  // finds: answer_overwritten
        : "memory");
    PTX("fence.proxy.async;");
    if (fault != answer_overwritten) __syncthreads();
  }
}
RIGHT(stolen_blocks)
PLANT(stolen_blocks, answer_overwritten)
