#pragma once

#include "compiler/ir/facts.h"

// How values and control move through loops and branches. It comes from MLIR's
// `RegionBranchOpInterface`, so that no pass needs a case for each kind of loop.
namespace kiln::ir {

/// The values that an operand of a loop, a branch or one of their terminators becomes. A loop's
/// initial value becomes an argument of its body, and its result if there is no iteration.
SmallVector<Value> successors_of(OpOperand& use);
/// The reverse: the operands that may become `value`.
SmallVector<OpOperand*> predecessors_of(Value value);
/// The values that decide which of an operation's regions run, and how often.
SmallVector<Value> conditions_of(Operation* op);

/// An operation's operands, and the values from outside that its regions use.
llvm::SetVector<Value> all_inputs_of(Operation* op);

using Operations = llvm::SetVector<Operation*>;
/// Adds the operations of `loop` that `values` come from, each after its own sources. False if they
/// need a branch, an atomic, or an argument of the loop other than `counter`.
bool add_sources(ValueRange values, Operation* loop, Value counter, Operations& sources);

/// The operation that defines a value, or whose region has it as an argument.
inline Operation* owner_of(Value value) {
  return isa<OpResult>(value) ? value.getDefiningOp() : value.getParentBlock()->getParentOp();
}

/// Takes `state` through a loop or a branch, along every path until nothing changes. `visit(block,
/// state)` takes it through one block, and `state.renamed(from, to)` across an edge that passes
/// values on. `state.merge(other)` joins two paths, and says whether that changed anything.
template <class State, class Visit>
void follow_paths(RegionBranchOpInterface op, State& state, Visit visit) {
  llvm::SmallDenseMap<Region*, State> entries;  // Null stands for the point after `op`.
  llvm::SmallSetVector<Region*, 2> waiting;
  const auto leave = [&](RegionBranchPoint from, const State& there) {
    SmallVector<RegionSuccessor> successors;
    op.getSuccessorRegions(from, successors);
    for (const RegionSuccessor& to : successors) {
      const State passed =
          there.renamed(op.getSuccessorOperands(from, to), to.getSuccessorInputs());
      auto [entry, is_new] = entries.try_emplace(to.getSuccessor(), passed);
      if ((is_new || entry->second.merge(passed)) && !to.isParent())
        waiting.insert(to.getSuccessor());
    }
  };
  leave(RegionBranchPoint::parent(), state);
  while (!waiting.empty()) {
    Region* region = waiting.pop_back_val();
    State inside = entries.at(region);
    visit(region->front(), inside);
    leave(cast<RegionBranchTerminatorOpInterface>(region->front().getTerminator()), inside);
  }
  state = entries.lookup(nullptr);
}

}  // namespace kiln::ir
