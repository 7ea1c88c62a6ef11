#pragma once

#include "runtime/sim/machine/machine.h"

// Counts of requests, sectors and bank conflicts. Nothing is counted unless the options ask for it.
namespace kiln::sim {

/// Each of `lanes` accesses `size` bytes at operand `address`.
void count_request(Warp& warp, const Instruction& in, Space space, int address, Lanes lanes,
                   uint32_t size);
void count_bulk_copy(Warp& warp, const Instruction& in, uint64_t global_bytes,
                     uint64_t shared_bytes);

/// Adds the counts of a cluster that has ended to its launch's.
void add_traffic(const Cluster& cluster);
std::vector<LineTraffic> traffic_by_line(const Launch& launch);

}  // namespace kiln::sim
