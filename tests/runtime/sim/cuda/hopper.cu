// Inline PTX: cp.async, mbarriers, bulk and tensor copies, wgmma.
#include <cuda_fp16.h>

#include "barriers.cuh"
#include "twins.cuh"

enum class Fault {
  none,
  wait_without_barrier,
  one_group_too_many,
  too_many_bytes,
  too_few_bytes,
  wrong_parity,
  stage_not_freed,
  too_few_arrivals,
  init_not_published,
  unfenced_store,
  source_reused,
  wrong_thread_waits,
  unfenced_operands,
  no_wgmma_fence,
  accumulator_read_early,
  scaled_after_fence,
  scaled_with_no_fence,
  newer_group_read,
  operand_overwritten,
  peer_not_asked,
  not_drained,
  box_misaligned,
  too_many_registers,
  mail_read_early,
  arrives_before_notice,
};
using enum Fault;

KERNEL(staged_copy) {
  __shared__ int tiles[2][128];
  const int t = threadIdx.x;
  const auto fetch = [&](int i) {
    PTX("cp.async.ca.shared.global [%0], [%1], 4, %2; cp.async.commit_group;",
        "r"(at(&tiles[i % 2][t])), "l"(in + 128 * i + t), "r"(i < 4 ? 4 : 0));
  };
  fetch(0);
  for (int i = 0; i < 4; ++i) {
    fetch(i + 1);
    if (fault == wait_without_barrier) __syncthreads();
    PTX("cp.async.wait_group %0;", "n"(fault == one_group_too_many ? 2 : 1));
    if (fault != wait_without_barrier) __syncthreads();
    out[128 * i + t] = tiles[i % 2][127 - t];  // finds: wait_without_barrier one_group_too_many
    __syncthreads();
  }
}
RIGHT(staged_copy)
PLANT(staged_copy, wait_without_barrier)
PLANT(staged_copy, one_group_too_many)

// Every thread tells the barrier of its copy, and one arrives for all.
KERNEL(signalled_copy) {
  __shared__ int tile[128];
  __shared__ uint64_t full;
  const int t = threadIdx.x;
  if (t == 0) init(full, 1);
  __syncthreads();
  PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(at(&tile[t])), "l"(in + t));
  // finds: arrives_before_notice
  PTX("cp.async.mbarrier.arrive.shared.b64 [%0];", "r"(at(&full)));
  if (fault != arrives_before_notice) __syncthreads();
  if (t == 127) arrive(full);
  wait(full, 0);
  out[t] = tile[127 - t];
}
RIGHT(signalled_copy)
PLANT(signalled_copy, arrives_before_notice)

// Warp 4 feeds the other four through two stages.
KERNEL(bulk_pipeline) {
  __shared__ alignas(16) int tiles[2][128];
  __shared__ uint64_t full[2], empty[2];
  const int t = threadIdx.x;
  if (t < 2) {
    init(full[t], 1);
    // finds: init_not_published too_few_arrivals
    init(empty[t], fault == too_few_arrivals ? 1 : 4);
  }
  if (fault != init_not_published) __syncthreads();
  constexpr int bytes = fault == too_many_bytes ? 528 : fault == too_few_bytes ? 256 : 512;
  for (int i = 0; i < 8; ++i) {
    const int stage = i % 2, parity = i / 2 % 2;
    if (t == 128) {
      if (fault != stage_not_freed) wait(empty[stage], parity ^ 1);
      expect(full[stage], bytes);  // finds: too_few_bytes too_many_bytes
      // finds: stage_not_freed wrong_parity
      bulk_load(tiles[stage], in + 128 * i, 512, full[stage]);
    } else if (t < 128) {
      // finds: too_many_bytes
      wait(full[stage], fault == wrong_parity ? parity ^ 1 : parity);
      out[128 * i + t] = tiles[stage][127 - t];  // finds: wrong_parity
      PTX("fence.proxy.async.shared::cta;");
      __syncwarp();
      if (t % 32 == 0) arrive(empty[stage]);  // finds: too_few_arrivals
    }
  }
}
RIGHT(bulk_pipeline)
PLANT(bulk_pipeline, too_many_bytes)
PLANT(bulk_pipeline, too_few_bytes)
PLANT(bulk_pipeline, wrong_parity)
PLANT(bulk_pipeline, stage_not_freed)
PLANT(bulk_pipeline, too_few_arrivals)
PLANT(bulk_pipeline, init_not_published)

KERNEL(bulk_stores) {
  __shared__ alignas(16) int tile[128];
  const int t = threadIdx.x;
  for (int i = 0; i < 4; ++i) {
    tile[127 - t] = in[128 * i + t];  // finds: unfenced_store source_reused wrong_thread_waits
    if (fault != unfenced_store) PTX("fence.proxy.async;");
    __syncthreads();
    // finds: unfenced_store source_reused wrong_thread_waits
    if (t == 0) bulk_store(out + 128 * i, tile, 512);
    if (t == (fault == wrong_thread_waits ? 1 : 0) && (fault != source_reused || i == 3))
      PTX("cp.async.bulk.wait_group.read 0;");
    __syncthreads();
  }
}
RIGHT(bulk_stores)
PLANT(bulk_stores, unfenced_store)
PLANT(bulk_stores, source_reused)
PLANT(bulk_stores, wrong_thread_waits)

INLINE uint64_t descriptor(const void* tile) { return at(tile) >> 4 | 8ULL << 16 | 16ULL << 32; }
INLINE void pin(float (&d)[4]) {
  asm volatile("" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])::"memory");
}
INLINE void wgmma(float (&d)[4], const void* a, const void* b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(descriptor(a)), "l"(descriptor(b))
      : "memory");
}

// The products of each row of `in` with its first eight. B is the top of A.
KERNEL(row_products) {
  __shared__ alignas(128) __half tile[8][2][8][8];
  const int t = threadIdx.x;
  float sums[4] = {}, seen = 0;
  for (int k = 0; k < 64; k += 16) {
    for (int i = t; i < 1024; i += 128)
      // finds: unfenced_operands operand_overwritten
      tile[i / 128][i / 8 % 2][i / 16 % 8][i % 8] = in[i / 16 * 64 + k + i % 16];
    if (fault != unfenced_operands) PTX("fence.proxy.async;");
    __syncthreads();
    pin(sums);
    if (fault != no_wgmma_fence) PTX("wgmma.fence.sync.aligned;");
    // finds: unfenced_operands no_wgmma_fence operand_overwritten accumulator_read_early
    wgmma(sums, tile, tile);
    if (fault == accumulator_read_early) seen += sums[0];  // finds: accumulator_read_early
    if (fault != operand_overwritten || k == 48) PTX("wgmma.wait_group.sync.aligned 0;");
    pin(sums);
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    out[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = sums[i] + seen;
}
RIGHT(row_products)
PLANT(row_products, unfenced_operands)
PLANT(row_products, no_wgmma_fence)
PLANT(row_products, accumulator_read_early)
PLANT(row_products, operand_overwritten)

// Nothing pins the sums, so nvcc moves their doubling past the fence.
KERNEL(doubled_products) {
  __shared__ alignas(128) __half tile[8][2][8][8];
  const int t = threadIdx.x;
  for (int i = t; i < 1024; i += 128) tile[i / 128][i / 8 % 2][i / 16 % 8][i % 8] = in[i];
  PTX("fence.proxy.async;");
  __syncthreads();
  float sums[4] = {};
  for (int k = 0; k < blockDim.x / 64; ++k) {
    if (fault != scaled_after_fence)
      for (float& sum : sums) sum *= 2;  // finds: scaled_with_no_fence
    if (fault != scaled_with_no_fence || k == 0) PTX("wgmma.fence.sync.aligned;");
    if (fault == scaled_after_fence)
      for (float& sum : sums) sum *= 2;  // finds: scaled_after_fence
    wgmma(sums, tile, tile);             // finds: scaled_after_fence scaled_with_no_fence
    PTX("wgmma.wait_group.sync.aligned 0;");
  }
  for (int i = 0; i < 4; ++i)
    out[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = sums[i];
}
RIGHT(doubled_products)
PLANT(doubled_products, scaled_after_fence)
PLANT(doubled_products, scaled_with_no_fence)

// One fence serves two groups, and nvcc zeroes the second accumulator only after the first commit.
KERNEL(two_groups) {
  __shared__ alignas(128) __half tile[8][2][8][8];
  const int t = threadIdx.x;
  for (int i = t; i < 1024; i += 128) tile[i / 128][i / 8 % 2][i / 16 % 8][i % 8] = in[i];
  PTX("fence.proxy.async;");
  __syncthreads();
  float older[4] = {}, newer[4] = {};
  PTX("wgmma.fence.sync.aligned;");
  wgmma(older, tile, tile);
  wgmma(newer, tile, tile);  // finds: newer_group_read
  PTX("wgmma.wait_group.sync.aligned 1;");
  int* mine = out + (t / 32 * 16 + t % 32 / 4) * 8 + t % 4 * 2;
  // finds: newer_group_read
  for (int i = 0; i < 2; ++i) mine[i] = fault == newer_group_read ? newer[i] : older[i];
  PTX("wgmma.wait_group.sync.aligned 0;");
  for (int i = 0; i < 2; ++i) mine[64 + i] = newer[2 + i];
}
RIGHT(two_groups)
PLANT(two_groups, newer_group_read)

// Each block of a pair loads one box of 8 rows by 32 for both; then they copy different boxes out.
// The map has the 128-byte swizzle.
KERNEL(multicast_copy) {
  __shared__ alignas(1024) int boxes[2][8][32];
  __shared__ uint64_t full, empty;
  const int t = threadIdx.x, rank = blockIdx.x % 2;
  if (t == 0) init(full, 1), init(empty, 2);
  publish_barriers();
  for (int i = 0; i < 8; ++i) {
    if (t == 0) {
      if (fault != peer_not_asked) wait(empty, i % 2 ^ 1);
      expect(full, sizeof boxes);
      const uint32_t to = at(boxes[rank]) + (fault == box_misaligned ? 16 : 0);
      // finds: peer_not_asked box_misaligned
      PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;",
          "r"(to), "l"(map), "r"(32 * rank), "r"(8 * i), "r"(at(&full)), "h"(uint16_t{3}));
    }
    wait(full, i % 2);
    const int row = t / 32, column = t % 32, other = rank ^ 1;
    out[(8 * i + row) * 64 + 32 * other + column] = boxes[other][row][column ^ row * 4];
    PTX("fence.proxy.async;");
    __syncthreads();
    if (t < 2) arrive(empty, t);  // finds: not_drained
  }
  if (fault != not_drained && t == 0) wait(empty, 1);
}
RIGHT(multicast_copy, __cluster_dims__(2))
PLANT(multicast_copy, peer_not_asked, __cluster_dims__(2))
PLANT(multicast_copy, not_drained, __cluster_dims__(2))
PLANT(multicast_copy, box_misaligned, __cluster_dims__(2))

KERNEL(register_budgets) {
  const int t = threadIdx.x;
  if (t < 128)
    PTX("setmaxnreg.dec.sync.aligned.u32 40;");
  else
    // finds: too_many_registers
    PTX("setmaxnreg.inc.sync.aligned.u32 %0;", "n"(fault == too_many_registers ? 240 : 232));
  out[t] = in[t];
}
RIGHT(register_budgets, __launch_bounds__(384, 1))
PLANT(register_budgets, too_many_registers, __launch_bounds__(384, 1))

KERNEL(async_mail) {
  __shared__ int mail[64];
  __shared__ uint64_t full;
  const int t = threadIdx.x, peer = blockIdx.x % 2 ^ 1, i = blockIdx.x * 64 + t;
  if (t == 0) init(full, 1);
  publish_barriers();
  if (t == 0) expect(full, sizeof mail);
  // finds: mail_read_early
  PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];",
      "r"(at(&mail[t], peer)), "r"(in[i]), "r"(at(&full, peer)));
  if (fault != mail_read_early) wait(full, 0);
  out[i] = mail[t];  // finds: mail_read_early
}
RIGHT(async_mail, __cluster_dims__(2))
PLANT(async_mail, mail_read_early, __cluster_dims__(2))
