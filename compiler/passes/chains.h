#pragma once

#include "compiler/analysis/liveness.h"

// A pending product and the values that pass it on, through loops and into later products, form a
// chain. One matrix in tensor memory holds them all in turn.
namespace kiln::ir {

struct Chain {
  /// Whether it never has two values at once, as one matrix needs.
  bool is_single(const Liveness& liveness) const;

  SmallVector<Value> values;
  SmallVector<MmaOp> products;
  SmallVector<arith::MulFOp> scalings;  ///< Of rows, by factors that are mostly 1.
  SmallVector<OpOperand*> entries;      ///< Where other tiles come in.
};

SmallVector<Chain> find_chains(Block& body, ArrayRef<MmaOp> products);

/// A finished sum that only goes on into later products, perhaps with its rows scaled, need not be
/// loaded. This makes one chain of them, and moves each counted `wait` to where its sum is read.
void join_chains(Block& body, ArrayRef<MmaOp> products);

}  // namespace kiln::ir
