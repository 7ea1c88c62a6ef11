#pragma once

#include "compiler/ir/dialect.h"

namespace kiln::ir {

inline Value integer(OpBuilder& builder, Location where, int64_t value) {
  return arith::ConstantIntOp::create(builder, where, value, 32);
}

/// Scalars that a pass reads and writes like a variable, anywhere in a nest of loops and branches.
/// Each read and write is a placeholder until `resolve`.
class Carried {
 public:
  SmallVector<Value> read(OpBuilder& builder, Location where, TypeRange types);
  void write(OpBuilder& builder, Location where, ValueRange values);
  /// Passes the values through the operations of `block` that hold a write, which are replaced.
  /// Gives those at its end.
  SmallVector<Value> resolve(Block& block, ValueRange initial);

 private:
  SmallVector<Value> carry(Block& block, SmallVector<Value> values);
  SmallVector<Value> carry_through(Operation* op, ValueRange initial);

  llvm::SetVector<Operation*> placeholders_;
};

/// A place in a ring: a slot, and the parity of how often the ring has gone round.
struct Position {
  Value slot, parity;
};

Position advanced(OpBuilder& builder, Location where, const Position& position, int slots);

/// One role's way round a ring.
class RingWalk {
 public:
  /// The position at the builder's place, which advances each time that place is passed.
  Position step(OpBuilder& builder, Location where, int slots);
  /// `body` holds every step. Gives the position at its end.
  Position resolve(Block& body);

 private:
  Carried position_;
};

}  // namespace kiln::ir
