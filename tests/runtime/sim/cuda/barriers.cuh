#pragma once

#include <cstdint>

#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")
#define INLINE __device__ __forceinline__

INLINE uint32_t at(const void* pointer) { return __cvta_generic_to_shared(pointer); }
INLINE uint32_t at(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(at(pointer)), "r"(rank));
  return address;
}
INLINE void init(uint64_t& barrier, int count) {
  PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(at(&barrier)), "r"(count));
}
INLINE void arrive(uint64_t& barrier) {
  PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(at(&barrier)));
}
INLINE void arrive(uint64_t& barrier, int rank) {
  PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(at(&barrier, rank)));
}
INLINE void expect(uint64_t& barrier, int bytes) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(at(&barrier)), "r"(bytes));
}
INLINE void wait(uint64_t& barrier, int parity) {
  PTX("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra "
      "again; }",
      "r"(at(&barrier)), "r"(parity));
}
INLINE void bulk_load(void* to, const void* from, int bytes, uint64_t& barrier) {
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];",
      "r"(at(to)), "l"(from), "r"(bytes), "r"(at(&barrier)));
}
INLINE void bulk_store(void* to, const void* from, int bytes) {
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;",
      "l"(to), "r"(at(from)), "r"(bytes));
}
INLINE void publish_barriers() {
  PTX("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
}
