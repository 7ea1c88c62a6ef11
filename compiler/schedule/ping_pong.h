#pragma once

#include "compiler/schedule/carried.h"
#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// Ping-pong: two copies of the consumer take a loop's iterations in turn, so that one multiplies
/// while the other stores.
class PingPong {
 public:
  static constexpr int copies = 2;

  /// Null, with an explanation where there is a loop to speak of, if the launch cannot take turns.
  /// The launch's operations before `start` are not the consumer's.
  static std::optional<PingPong> find(LaunchOp launch, Block::iterator start, ArrayRef<Feed> feeds,
                                      Slice slice);

  /// Whether two consumers could each hold their tiles.
  static bool has_registers(LaunchOp launch, bool all_tma);

  /// Gives each iteration to one copy. The other only finds the values that the iteration hands on,
  /// and calls `skip` as `Slice::repeat` calls `visit`.
  void split_iterations(RoleOp consumer, Slice::Visitor skip);
  /// Once the iteration waits for its stages: lets one copy at a time multiply.
  void order_products(RoleOp consumer);

 private:
  PingPong(scf::ForOp loop, Slice slice) : loop_(loop), slice_(std::move(slice)) {}

  scf::ForOp loop_;
  Slice slice_;
  Carried whose_turn_;
  Block* iteration_ = nullptr;
};

}  // namespace kiln::ir
