#pragma once

#include "compiler/ir/facts.h"
#include "mlir/Analysis/Liveness.h"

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

/// Whether `value` exists before `point`, and is used after it or inside it.
bool outlives(const Liveness& liveness, Value value, Operation* point);

/// Whether a tile follows from indices and scalars alone, so that no registers need hold it.
bool is_free_tile(Value tile, DenseMap<Value, bool>& known);

/// The most words of tiles that a launch's threads hold at once, all together. It leaves out tiles
/// that are cheap to make again, and those that products can read from memory.
int64_t most_live_words(LaunchOp launch);
/// Likewise for the tiles that a loop carries or makes.
int64_t most_live_words(scf::ForOp loop);

}  // namespace kiln::ir
