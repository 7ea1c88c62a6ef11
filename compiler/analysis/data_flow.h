#pragma once

#include "compiler/analysis/flow.h"
#include "mlir/Analysis/DataFlow/SparseAnalysis.h"
#include "mlir/Analysis/DataFlow/Utils.h"

namespace kiln::ir {

/// A fact about each value of a program, from MLIR's sparse data-flow solver. The solver passes
/// facts through loops and branches, and merges them by `joined(old, more)`. For any other value,
/// it asks `rule`, and asks again whenever a fact changes that the rule has looked up.
template <class Fact>
class DataFlow {
 public:
  using Lookup = function_ref<Fact(Value)>;
  using Rule = std::function<Fact(Value, Lookup)>;

  /// With `follows_control`, the rule also has a say in the results of loops and branches.
  DataFlow(ProgramOp program, Rule rule, bool follows_control = false)
      : solver_(DataFlowConfig().setInterprocedural(false)) {
    dataflow::loadBaselineAnalyses(solver_);
    solver_.load<Analysis>(std::move(rule), follows_control);
    if (failed(solver_.initializeAndRun(program))) fail(program, "internal error in an analysis");
  }

  /// `Fact{}` in code that never runs.
  Fact of(Value value) const {
    const Lattice* lattice = solver_.lookupState<Lattice>(value);
    return lattice ? lattice->getValue().fact.value_or(Fact{}) : Fact{};
  }

 private:
  struct State {
    std::optional<Fact> fact;  ///< Empty until the solver has reached the value.

    static State join(const State& old, const State& more) {
      return old.fact && more.fact ? State{joined(*old.fact, *more.fact)} : old.fact ? old : more;
    }
    bool operator==(const State&) const = default;
    void print(raw_ostream& out) const { out << (fact ? "reached" : "not reached"); }
  };
  using Lattice = dataflow::Lattice<State>;
  using Base = dataflow::SparseForwardDataFlowAnalysis<Lattice>;

  struct Analysis : Base {
    Analysis(DataFlowSolver& solver, Rule rule, bool follows_control)
        : Base(solver), rule(std::move(rule)), follows_control(follows_control) {}

    LogicalResult initialize(Operation* top) override {
      top->walk([&](Operation* op) { visit_control(op); });
      return Base::initialize(top);
    }
    LogicalResult visit(ProgramPoint* point) override {
      if (!point->isBlockStart()) visit_control(point->getPrevOp());
      return Base::visit(point);
    }
    void visit_control(Operation* op) {
      if (follows_control && isa<RegionBranchOpInterface>(op))
        for (const Value result : op->getResults())
          setToEntryState(this->getLatticeElement(result));
    }
    LogicalResult visitOperation(Operation*, ArrayRef<const Lattice*>,
                                 ArrayRef<Lattice*> results) override {
      this->setAllToEntryStates(results);
      return success();
    }
    /// The solver calls this for each value that control flow does not explain.
    void setToEntryState(Lattice* lattice) override {
      Value value = lattice->getAnchor();
      ProgramPoint* point = isa<OpResult>(value)
                                ? this->getProgramPointAfter(value.getDefiningOp())
                                : this->getProgramPointBefore(value.getParentBlock());
      const auto known = [&](Value input) -> const std::optional<Fact>& {
        return this->getLatticeElementFor(point, input)->getValue().fact;
      };
      if (!llvm::all_of(owner_of(value)->getOperands(),
                        [&](Value x) { return known(x).has_value(); }))
        return;
      const Fact fact = rule(value, [&](Value input) { return known(input).value_or(Fact{}); });
      this->propagateIfChanged(lattice, lattice->join(State{fact}));
    }

    Rule rule;
    bool follows_control;
  };

  DataFlowSolver solver_;
};

}  // namespace kiln::ir
