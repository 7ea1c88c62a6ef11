#pragma once

#include "compiler/ir/dialect.h"

namespace kiln::ir {

inline Value integer(OpBuilder& builder, Location where, int64_t value) {
  return arith::ConstantIntOp::create(builder, where, value, 32);
}

/// Scalars that a pass reads and writes like a variable, anywhere in a nest of loops and branches.
/// Each read and write is a placeholder until `resolve`. What a role writes stays in that role.
class Carried {
 public:
  SmallVector<Value> read(OpBuilder& builder, Location where, TypeRange types);
  void write(OpBuilder& builder, Location where, ValueRange values);
  /// Passes the values through `block`. Its loops and branches that hold a write are replaced.
  void resolve(Block& block, ValueRange initial);

 private:
  SmallVector<Value> carry(Block& block, SmallVector<Value> values);
  SmallVector<Value> carry_through(Operation* op, ValueRange initial);

  DenseSet<Operation*> placeholders_;
  DenseMap<Operation*, bool> holders_;  // Each with whether it holds a write.
};

}  // namespace kiln::ir
