#pragma once

#include "compiler/ir/dialect.h"

namespace kiln::ir {

/// The products of one block that add to the same accumulator, one after another, with nothing else
/// that reads it between them.
SmallVector<MmaOp, 2> chain_of(MmaOp product);

/// Lets a product run on into the next iteration, if all that its loop does with the result is to
/// pass it back as the accumulator. Says whether the product is asynchronous now.
bool overlap_iterations(MmaOp product);

/// What `pending` has become in `block`, after any branches between; null if it is in a loop there.
Value passed_out_to(Block* block, Value pending);

/// Unrolls by two each loop whose overlapped product reads registers, so that an iteration's
/// operands get other registers than those that the last iteration's product is still reading.
void pair_iterations(LaunchOp launch);

}  // namespace kiln::ir
