#pragma once

#include "compiler/ir/builder.h"

namespace kiln::ir {

/// The part of a launch, a role or a loop that some values depend on, with the loops and branches
/// around it: what another role must repeat to have those values too.
class Slice {
 public:
  using Visitor = function_ref<void(IrBuilder&, Operation*, IRMapping&)>;

  /// What is defined outside `scope` is there for all, and needs no repeating.
  explicit Slice(Operation* scope) : scope_(scope) {}
  /// Of `roots` themselves, for a caller that knows that all they need can be repeated.
  Slice(Operation* scope, ArrayRef<Operation*> roots);

  /// Adds what `op` needs. If that cannot be repeated, it adds nothing and gives the reason.
  std::optional<std::string> add(Operation* op) {
    return add(op->getParentOp(), op->getOperands());
  }
  /// Likewise for `values`, inside the loop or branch `parent`.
  std::optional<std::string> add(Operation* parent, ValueRange values);
  /// Copies the slice's part of `block`. `visit` sees each original operation that the copy passes.
  void repeat(IrBuilder& builder, Block& block, IRMapping& values, Visitor visit) const;
  /// Copies the slice's part of a loop or a branch.
  Operation* repeat(IrBuilder& builder, Operation* op, IRMapping& values, Visitor visit) const;

  bool contains(Operation* op) const { return ops_.contains(op); }
  /// Atomics, such as those that draw a ticket from a queue. Only one role may run them.
  SmallVector<AtomicOp> draws() const;

 private:
  void need(Value value);
  void need_control(Operation* op);

  Operation* scope_;
  llvm::SetVector<Operation*> ops_;
  llvm::SetVector<Value> values_;  // Those from `checked_` on have not been followed yet.
  size_t checked_ = 0;
  bool takes_anything_ = false;
};

}  // namespace kiln::ir
