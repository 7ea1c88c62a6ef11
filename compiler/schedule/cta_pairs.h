#pragma once

#include "compiler/ir/builder.h"

namespace kiln::ir {

/// Whether a product that the compiler places reads both operands from shared memory, and keeps its
/// accumulator in tensor memory.
bool only_sums_in_tensor_memory(MmaOp op);

/// Whether two blocks could run each product together. `is_shared` says whether they make a load
/// alike.
bool can_pair_products(LaunchOp launch, function_ref<bool(LoadOp)> is_shared);

/// Pairs the products of a cluster of two, if it can. Its blocks are known to make the `shared`
/// loads alike.
void pair_products(LaunchOp launch, ArrayRef<LoadOp> shared);

}  // namespace kiln::ir
