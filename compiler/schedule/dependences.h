#pragma once

#include "compiler/schedule/feeds.h"
#include "compiler/schedule/modulo.h"

namespace kiln::ir {

/// The graph of a block of products, which is a loop's body or a branch in one. Work that is cheap
/// to repeat, such as indices, and the reading of stages are no nodes: they go with their users.
class Dependences {
 public:
  /// `feeds` has the loads that are to become stages, if the block still has them. With `hold`, the
  /// costs are those with left operands in registers.
  explicit Dependences(Block& block, ArrayRef<Feed> feeds = {}, bool hold = false);

  /// Why the block's operations must keep their order; empty if they need not.
  std::string obstacle() const;
  /// Null for a branch.
  scf::ForOp loop() const { return dyn_cast<scf::ForOp>(block_->getParentOp()); }
  bool is_node(Operation* op) const { return numbers_.contains(op); }
  /// The values of the block that `op` uses, in its regions too.
  SmallVector<Value> inputs_of(Operation* op) const;

  modulo::Graph graph;
  SmallVector<Operation*> ops;  ///< For each node.
  SmallVector<MmaOp> products;
  int outside_registers = 0;  ///< Of a thread, for tiles from before the loop.

 private:
  void connect(Value value, modulo::Edge edge, DenseSet<Value>& seen);
  void keep_together(const void* group, int node);

  Block* block_;
  DenseMap<Operation*, int> numbers_;
  DenseMap<Operation*, const void*> stages_;  // For what reads a stage: which one.
  DenseMap<const void*, int> first_of_group_;
};

}  // namespace kiln::ir
