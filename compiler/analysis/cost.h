#pragma once

#include "compiler/ir/facts.h"

namespace kiln::ir {

/// How often `op` runs, at a guess: each loop around it counts for eight iterations.
int64_t frequency_of(Operation* op);

/// Roughly the instructions that a thread runs for a launch's tiles, once they have layouts.
struct LayoutCost {
  explicit LayoutCost(LaunchOp launch);

  int64_t total = 0;
  int64_t exchanges = 0;  ///< The part that only moves elements between threads.
};

}  // namespace kiln::ir
