#pragma once

#include "compiler/ir/facts.h"

// How long values and buffers live.
namespace kiln::ir {

/// Numbers a launch's operations in program order.
class ProgramOrder {
 public:
  explicit ProgramOrder(LaunchOp launch);

  /// Where the operation of `block` that holds `op` starts, and where it ends.
  int start_of(Operation* op, Block* block) const {
    return spans_.at(block->findAncestorOpInBlock(*op)).first;
  }
  int end_of(Operation* op, Block* block) const {
    return spans_.at(block->findAncestorOpInBlock(*op)).second;
  }

 private:
  DenseMap<Operation*, std::pair<int, int>> spans_;
};

/// Whether `value` exists before `point` and is used after it.
bool outlives(Value value, Operation* point);

}  // namespace kiln::ir
