#pragma once

#include "kiln/compiler/ir/access.h"

// Finding the loads that another role could make ahead of time.
namespace kiln::ir {

/// What it takes to make some loads again, away from the code that uses their results.
class Slice {
 public:
  using Visitor = function_ref<void(OpBuilder&, Operation*, IRMapping&)>;

  /// Adds what `op` needs. If that cannot be repeated, it adds nothing and gives the reason.
  std::optional<std::string> add(Operation* op);
  /// Copies the slice's part of `block`. `visit` sees each original operation that the copy passes.
  void repeat(OpBuilder& builder, Block& block, IRMapping& values, Visitor visit) const;

  bool contains(Operation* op) const { return ops_.contains(op); }
  bool contains(Value value) const { return values_.contains(value); }

 private:
  void need(Value value);
  void need_control(Operation* op);
  void repeat_control(OpBuilder& builder, Operation* op, IRMapping& values, Visitor visit) const;

  DenseSet<Operation*> ops_;
  DenseSet<Value> values_;
  std::optional<std::string> obstacle_;
};

/// Loads in one block that share a stage and its barriers: a load joins the stage that its first
/// product reads already.
struct Feed {
  SmallVector<LoadOp, 2> loads;
  SmallVector<MmaOp, 2> products;

  Block* block() const { return loads.front()->getBlock(); }
  int64_t bytes() const;
};

/// Explains each load that it leaves out.
SmallVector<Feed> find_feeds(LaunchOp launch, Slice& slice);
/// Whether all blocks of a cluster get to `op` equally often; and also compute `value` alike.
bool is_reached_alike(Operation* op);
bool is_same_in_cluster(Value value);

}  // namespace kiln::ir
