#pragma once

#include "compiler/ir/builder.h"
#include "compiler/schedule/feeds.h"

// Whether the loads of a launch or a role can move to a producer role.
namespace kiln::ir {

/// A block has 32, and a producer needs up to four.
inline constexpr int most_consumer_warps = 28;
/// The registers beside those of tiles with which a loop rarely spills, and without which it must.
inline constexpr int spare_registers = 16, fewest_spare_registers = 8;

/// The registers that each thread needs for the largest accumulator.
int64_t accumulator_size(LaunchOp launch);
/// Instructions at the very start, such as a wait for the previous launch, are for both roles.
Block::iterator start_of_consumer(LaunchOp launch);
RoleOp new_role(IrBuilder& at, StringRef name, int first_warp, int warps, int copies,
                int registers);
bool involves_whole_block(Operation* op);
/// Why the code of `scope` rules a producer out; empty if it does not.
std::string obstacle_to_producer(Operation* scope, LaunchOp launch);
/// Whether the target and the author allow one too, and each feed has room for two stages.
bool can_have_producer(Operation* scope, LaunchOp launch, ArrayRef<Feed> feeds);

}  // namespace kiln::ir
