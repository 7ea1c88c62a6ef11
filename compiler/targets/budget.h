#pragma once

#include <algorithm>
#include <cstdint>

#include "target.h"

// How an SM's registers and shared memory are shared out. The passes and the library's kernels all
// ask here. `occupancy` is the number of blocks on an SM, and 0 counts as 1.
namespace kiln {

/// The registers of a thread that an accumulator can take and still leave room for other tiles.
inline constexpr int accumulator_registers = 128;
/// Those that a thread of a loop of products needs for addresses, counters and barriers.
inline constexpr int scalar_registers = 32;
/// The shared memory through which a large result leaves: two slices, which keep TMA busy.
inline constexpr int64_t epilogue_bytes = int64_t{32} * 1024;

/// What each thread of a block of `warps` starts with.
constexpr int registers_at_start(int warps, int occupancy) {
  return std::min(248, 2048 / std::max(1, occupancy) / warps / 8 * 8);
}

/// For each thread. Both are 0 where the roles need no budgets, or can have none.
struct RoleRegisters {
  int consumer = 0, producer = 0;
};

/// For `warps` of consumers, whose threads each hold `accumulator` registers, and a producer of
/// four warps. A producer that only starts TMA copies needs few.
constexpr RoleRegisters share_registers(const Target& target, int warps, int64_t accumulator,
                                        bool by_tma = true, int occupancy = 1) {
  if (!target.register_budgets || warps % 4 != 0 || (warps + 4) * std::max(1, occupancy) <= 8)
    return {};
  const int start = registers_at_start(warps + 4, occupancy);
  const int for_tma = accumulator > accumulator_registers ? 24 : warps > 8 ? 32 : 40;
  const int producer = std::min(start, by_tma ? for_tma : occupancy > 1 ? 72 : 88);
  return {std::min(240, (start * (warps + 4) - producer * 4) / warps / 8 * 8), producer};
}

/// The bytes that a block has for tensors, beside its barriers.
constexpr int64_t shared_room(const Target& target, int occupancy) {
  return target.shared_bytes / std::max(1, occupancy) - 1024;
}

/// How many stages fit in `room` beside the slices of a result of `result_bytes`. The slices get
/// thinner where that gains a second or third stage.
constexpr int stages_that_fit(int64_t room, int64_t stage_bytes,
                              int64_t result_bytes = epilogue_bytes) {
  const int64_t slices = std::min(result_bytes, epilogue_bytes);
  return static_cast<int>(std::max((room - slices) / stage_bytes,
                                   std::min<int64_t>(3, (room - slices / 4) / stage_bytes)));
}

}  // namespace kiln
