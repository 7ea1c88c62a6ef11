#pragma once

#include "compiler/schedule/feeds.h"

// The pipelines between a producer and a consumer that the compiler makes.
namespace kiln::ir {

/// Shared buffers for the operands of products. Feeds that load the same tiles of the same tensors
/// one after another, as two loops do, go through one ring.
class Ring {
 public:
  Ring(const Feed& feed, SmallVector<bool, 2> multicast)
      : feeds{feed}, multicast_(std::move(multicast)) {}

  bool can_take(const Feed& feed, ArrayRef<bool> multicast) const;
  /// Whether every copy is sure to be TMA's, so that one thread can be the producer.
  bool is_all_tma() const;
  const Feed* feed_ending_in(Operation* op) const;

  // The steps of the rewrite, in order.
  void declare(IrBuilder at, Sharing sharing);
  void produce(IrBuilder at, const Feed& feed, const IRMapping& values);
  /// Moves the consumer past a stage that its other copy takes.
  void skip(IrBuilder at) const;
  /// Replaces the loads.
  void consume();
  void release();

  SmallVector<Feed, 1> feeds;
  bool is_innermost = false;
  int stages = 1;

 private:
  SmallVector<bool, 2> multicast_;  // For each load of a feed.
  SmallVector<Value, 2> buffers_, slots_;
  Value pipeline_;
};

std::vector<Ring> form_rings(ArrayRef<Feed> feeds, LaunchOp launch);

/// Passes the result of an atomic, which only the producer runs, on to the consumer.
class Relay {
 public:
  Relay(IrBuilder at, AtomicOp draw);

  /// Does nothing unless `op` is the atomic, which the producer has just repeated.
  void send_after(IrBuilder at, Operation* op, const IRMapping& values);
  void receive();

 private:
  AtomicOp draw_;
  Value values_, pipeline_;
};

}  // namespace kiln::ir
