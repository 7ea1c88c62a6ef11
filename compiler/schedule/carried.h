#pragma once

#include "compiler/ir/builder.h"

namespace kiln::ir {

/// Scalars that a pass reads and writes like a variable, anywhere in a nest of loops and branches.
/// Each read and write is a placeholder until `resolve`. What a role writes stays in that role.
class Carried {
 public:
  SmallVector<Value> read(IrBuilder& at, TypeRange types);
  void write(IrBuilder& at, ValueRange values);
  /// Passes the values through `block`. Its loops and branches that hold a write are replaced.
  void resolve(Block& block, ValueRange initial);

 private:
  SmallVector<Value> carry(Block& block, SmallVector<Value> values);
  SmallVector<Value> carry_through(Operation* op, ValueRange initial);

  DenseSet<Operation*> placeholders_;
  DenseMap<Operation*, bool> holders_;  // Each with whether it holds a write.
};

}  // namespace kiln::ir
