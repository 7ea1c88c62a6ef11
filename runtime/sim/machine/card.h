#pragma once

#include <cstdint>
#include <string_view>

namespace kiln::sim {

/// The limits of one kind of GPU.
struct Card {
  std::string_view target;
  int sm;  ///< 90 for sm_90a.
  uint32_t shared_per_block, threads_per_sm, blocks_per_sm, max_cluster_size;
};

inline constexpr Card cards[] = {
    {"sm_80", 80, 163 << 10, 2048, 32, 1},     {"sm_86", 86, 99 << 10, 1536, 16, 1},
    {"sm_89", 89, 99 << 10, 1536, 24, 1},      {"sm_90a", 90, 227 << 10, 2048, 32, 16},
    {"sm_100a", 100, 227 << 10, 2048, 32, 16}, {"sm_103a", 103, 227 << 10, 2048, 32, 16},
    {"sm_120a", 120, 99 << 10, 1536, 24, 8},
};

inline constexpr uint32_t registers_per_sm = 65536;
inline constexpr uint32_t max_block_threads = 1024;
inline constexpr uint32_t max_local_bytes = 512 << 10;

}  // namespace kiln::sim
