#pragma once

#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"

// Blackwell's tensor memory: 128 lanes of 512 cells. An address is `lane << 16 | column`.
namespace kiln::sim {

inline constexpr uint32_t cell_bytes = 4;
inline constexpr int tensor_lane_shift = 16;

/// `columns` cells of one lane. Throws the finding unless the block has allocated them.
Place locate_cells(Warp& warp, const Instruction& in, Block& block, uint32_t address,
                   uint32_t columns);

/// An access by a thread's tcgen05.mma or cp.
Access tensor_core_access(Warp& warp, const Instruction& in, int lane, bool write);

/// The warp's block, or with cta_group::2 its pair.
std::span<Block> blocks_of_group(Warp& warp);

/// Throws unless the simulator can follow a shared memory descriptor.
Word checked_descriptor(Warp& warp, const Instruction& in, int operand, int lane);

void decode_tensor_product(Decoder& d);

}  // namespace kiln::sim
