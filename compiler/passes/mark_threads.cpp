#include "kiln/compiler/ir/facts.h"
#include "kiln/compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Finds the values that can differ between a role's threads, and the regions that only some run.
class Divergence {
 public:
  explicit Divergence(LaunchOp launch) {
    do {
      changed_ = false;
      launch.getBody()->walk<WalkOrder::PreOrder>([&](Operation* op) { visit(op); });
    } while (changed_);
  }

  bool has_divergent_operand(Operation* op) const {
    return llvm::any_of(op->getOperands(), [&](Value v) { return values_.contains(v); });
  }
  bool is_under_divergence(Operation* op) const { return regions_.contains(op->getParentOp()); }

 private:
  void mark(ValueRange values) {
    for (Value value : values) changed_ |= values_.insert(value).second;
  }
  void flow(ValueRange from, ValueRange to) {
    for (auto [source, destination] : llvm::zip(from, to))
      if (values_.contains(source)) mark(destination);
  }
  void branch_on(Operation* op, ValueRange conditions) {
    const bool divergent = llvm::any_of(conditions, [&](Value v) { return values_.contains(v); });
    if (divergent) mark(op->getResults());
    if (divergent || is_under_divergence(op)) changed_ |= regions_.insert(op).second;
  }

  void visit(Operation* op) {
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      branch_on(op, {loop.getLowerBound(), loop.getUpperBound(), loop.getStep()});
      flow(loop.getLowerBound(), loop.getInductionVar());
      flow(loop.getStep(), loop.getInductionVar());
      flow(loop.getInitArgs(), loop.getRegionIterArgs());
      flow(loop.getYieldedValues(), loop.getRegionIterArgs());
      flow(loop.getRegionIterArgs(), loop.getResults());
    } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
      branch_on(op, branch.getCondition());
      for (Region& region : op->getRegions())
        if (!region.empty()) flow(region.front().getTerminator()->getOperands(), op->getResults());
    } else if (auto repeat = dyn_cast<scf::WhileOp>(op)) {
      branch_on(op, repeat.getConditionOp().getCondition());
      flow(repeat.getInits(), repeat.getBeforeArguments());
      flow(repeat.getYieldOp().getOperands(), repeat.getBeforeArguments());
      flow(repeat.getConditionOp().getArgs(), repeat.getAfterArguments());
      flow(repeat.getConditionOp().getArgs(), repeat.getResults());
    } else if (isa<AfterOp>(op)) {
      branch_on(op, {});
    } else if (is_source(op) || has_divergent_operand(op)) {
      if (!isa<AssembleOp>(op)) mark(op->getResults());
    }
  }

  bool is_source(Operation* op) const {
    if (auto id = dyn_cast<IdOp>(op)) return id.getId() <= Id::warp && !id.getUniform();
    if (auto ptx = dyn_cast<PtxOp>(op)) return !ptx.getUniform();
    return isa<FragmentOp>(op) || (isa<AtomicOp, LoadOp>(op) && is_under_divergence(op));
  }

  DenseSet<Value> values_;
  DenseSet<Operation*> regions_;
  bool changed_ = false;
};

}  // namespace

void mark_threads(LaunchOp launch) {
  const Divergence divergence(launch);
  launch.getBody()->walk([&](Operation* op) {
    const bool some_threads = divergence.is_under_divergence(op);
    if (!some_threads && !divergence.has_divergent_operand(op)) return;
    if (isa<LoadOp, StoreOp, AtomicOp, CopyOp, PrintOp>(op) ||
        (some_threads && isa<ArriveOp, WaitOp>(op)))
      op->setAttr("per_thread", UnitAttr::get(op->getContext()));
    if (isa<scf::SCFDialect>(op->getDialect()) || isa<AssembleOp>(op)) return;
    if (llvm::none_of(op->getOperands(), is_tile) && llvm::none_of(op->getResults(), is_tile))
      return;
    fail(op, "{}",
         some_threads
             ? "a tile operation needs all of its role's threads, but only some get here\n"
               "  move it out of the `when` or `range` that depends on the thread, or use a role"
             : "a tile operation uses a value that differs from thread to thread\n"
               "  to build a tile from each thread's values, use from_fragment");
  });
}

}  // namespace kiln::ir
