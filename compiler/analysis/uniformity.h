#pragma once

#include "compiler/ir/facts.h"

namespace kiln::ir {

/// Among whom a value may differ. A tile counts as one value, which its block's threads share.
enum class Varies : uint8_t {
  by_cluster,  ///< All blocks of a cluster have the same, as with `block() / cluster_size()`.
  by_block,    ///< All threads of a role have the same, as with `block()`.
  by_thread,   ///< As with `thread()`.
};

class Uniformity {
 public:
  explicit Uniformity(LaunchOp launch);

  Varies of(ValueRange values) const;
  /// Of how often `op` is reached.
  Varies of_reaching(Operation* op) const { return regions_.lookup(op->getParentOp()); }

 private:
  void visit(Operation* op);
  Varies of_results(Operation* op) const;
  void raise(Varies& known, Varies found);

  LaunchOp launch_;
  DenseMap<Value, Varies> values_;
  DenseMap<Operation*, Varies> regions_;
  bool changed_ = true;
};

}  // namespace kiln::ir
