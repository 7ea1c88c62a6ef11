#pragma once

#include "kiln/compiler/passes/feeds.h"
#include "kiln/compiler/passes/positions.h"

namespace kiln::ir {

/// On a loop whose author has promised `independent_trips`.
inline constexpr llvm::StringLiteral independent_attribute = "kiln.independent";

/// Ping-pong: two copies of the consumer take a loop's trips in turn, so that one multiplies while
/// the other stores.
class Turns {
 public:
  static constexpr int copies = 2;

  /// Null, with an explanation where there is a loop to speak of, if the launch cannot take turns.
  /// The launch's operations before `start` are not the consumer's.
  static std::optional<Turns> find(LaunchOp launch, Block::iterator start, ArrayRef<Feed> feeds,
                                   Slice slice);

  /// Gives each trip to one copy. The other only finds the values that the trip hands on, and
  /// calls `skip` as `Slice::repeat` calls `visit`.
  void split_trips(RoleOp consumer, Slice::Visitor skip);
  /// Once the trip waits for its stages: lets one copy at a time multiply.
  void order_products(RoleOp consumer);

 private:
  Turns(scf::ForOp loop, Slice slice) : loop_(loop), slice_(std::move(slice)) {}

  scf::ForOp loop_;
  Slice slice_;
  RingWalk walk_;
  Position turn_;
  Block* trip_ = nullptr;
};

}  // namespace kiln::ir
