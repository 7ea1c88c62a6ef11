#pragma once

#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// Why persistent blocks cannot share out the iterations of a tile's loop; empty if they can.
std::string obstacle_to_stream_k(LaunchOp launch, ArrayRef<Feed> feeds);
/// For a loop of sums, directly in the loop over tiles of a launch that fills the device.
void share_last_wave(scf::ForOp loop, bool splits_rows);

}  // namespace kiln::ir
