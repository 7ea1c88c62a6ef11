#pragma once

#include "compiler/analysis/flow.h"
#include "compiler/schedule/persist.h"

// The pipelines between a producer and a consumer that the compiler makes.
namespace kiln::ir {

/// Shared buffers for the operands of products. Feeds that load the same tiles of the same tensors
/// one after another, as two loops do, go through one ring.
class Ring {
 public:
  Ring(const Feed& feed, SmallVector<Value, 2> multicast)
      : feeds{feed}, multicast_(std::move(multicast)) {}

  bool can_take(const Feed& feed, ArrayRef<Value> multicast) const;
  const Feed* feed_ending_in(Operation* op) const;

  // The steps of the rewrite, in order.
  void declare(IrBuilder at, Sharing sharing);
  void produce(IrBuilder at, const Feed& feed, const IRMapping& values);
  /// Moves the consumer past a stage that its other copy takes.
  void skip(IrBuilder at) const;
  /// Replaces the loads. With `hold`, those that can go to registers.
  void consume(bool hold);
  void release();

  SmallVector<Feed, 1> feeds;
  bool is_innermost = false;
  int stages = 1;

 private:
  void release_in(Block& block, ArrayRef<Operation*> readers, Value slot) const;

  // For each load of a feed: where the cluster shares it, or null for nowhere.
  SmallVector<Value, 2> multicast_;
  SmallVector<Value, 2> buffers_;
  Value pipeline_;
};

std::vector<Ring> form_rings(ArrayRef<Feed> feeds, LaunchOp launch, const SharedLoads& shared);

/// Passes the result of an atomic, which only the producer runs, on to the consumer. Where a loop
/// only computes its next values from it, those are passed instead.
class Relay {
 public:
  Relay(IrBuilder at, AtomicOp draw, Slice& slice);

  /// Does nothing unless the producer, which has just repeated `op`, now has all the values.
  void send_after(IrBuilder at, Operation* op, const IRMapping& values);
  void receive();

 private:
  Value place_of(IrBuilder& at, Value slot, size_t index) const;

  Operations work_;  // What the consumer is spared, in program order.
  SmallVector<Value> results_;
  Value buffer_, pipeline_;
};

}  // namespace kiln::ir
