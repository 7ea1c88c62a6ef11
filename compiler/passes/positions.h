#pragma once

#include "kiln/compiler/ir/dialect.h"

namespace kiln::ir {

/// A place in a ring: a slot, and the parity of how often the ring has gone round.
struct Position {
  Value slot, parity;
};

Position advanced(OpBuilder& builder, Location where, const Position& position, int slots);

/// One role's way round a ring, through any nest of loops and branches.
class RingWalk {
 public:
  /// The position at the builder's place, which advances each time that place is passed. It is a
  /// placeholder until `resolve`.
  Position step(OpBuilder& builder, Location where);
  /// Carries the position through `body`, which holds every step. Gives the one at its end.
  Position resolve(Block& body, int slots);

 private:
  Position carry(Block& block, Position position, int slots);

  SmallVector<Operation*> steps_;
};

}  // namespace kiln::ir
