// Makes a loop that multiplies only under a condition visit just the iterations that do. Its
// products are then directly in its body, where one can run an iteration after another.
//
//   for (Value j : range(n))                Value count = <how many j are seen>;
//     for (auto _ : when(seen(j)))    =>    for (Value _ : range(count)) {
//       step(j);                              while (!seen(j)) ++j;
//                                             step(j++);
//                                           }

#include "compiler/schedule/compact_loops.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "mlir/IR/PatternMatch.h"

namespace kiln::ir {

namespace {

/// On a loop that looks for the next iteration. It is sure to end, so it may go if it is not used.
constexpr llvm::StringLiteral search_attribute = "kiln.search";

bool is_idle(Operation& op) {
  return op.getNumRegions() == 0 && (isMemoryEffectFree(&op) || loads_constant(&op));
}

/// The branch that has several products and all the loop's work; null if there is none.
scf::IfOp only_branch(scf::ForOp loop) {
  const auto busy = llvm::make_filter_range(*loop.getBody(), std::not_fn(is_idle));
  auto branch = llvm::hasSingleElement(busy) ? dyn_cast<scf::IfOp>(*busy.begin()) : nullptr;
  if (!branch || !branch.elseBlock() || !branch.elseBlock()->without_terminator().empty() ||
      llvm::count_if(branch.thenBlock()->getOps<MmaOp>(), [](MmaOp op) { return !op.getAsync(); }) <
          2)
    return nullptr;
  for (auto [argument, next, result] :
       llvm::zip(loop.getRegionIterArgs(), loop.getYieldedValues(), loop.getResults())) {
    const bool passes_through =
        next.getDefiningOp() == branch &&
        branch.elseYield().getOperand(cast<OpResult>(next).getResultNumber()) == argument;
    if (!passes_through && !(argument.use_empty() && result.use_empty())) return nullptr;
  }
  return branch;
}

void compact(scf::ForOp loop, scf::IfOp branch, ArrayRef<Operation*> test) {
  IrBuilder at(loop);
  const auto is_seen = [&](Value index) {
    IRMapping values;
    values.map(loop.getInductionVar(), index);
    for (Operation* op : test) at.clone(*op, values);
    return values.lookupOrDefault(branch.getCondition());
  };
  const Type type = loop.getStep().getType();
  const Value zero = at.zero(type), one = at.constant(type, 1), step = loop.getStep();
  auto count = at.emit<scf::ForOp>(loop.getLowerBound(), loop.getUpperBound(), step, zero, nullptr,
                                   loop.getUnsignedCmp());
  at.setInsertionPointToStart(count.getBody());
  const Value more = at.make<arith::ExtUIOp>(type, is_seen(count.getInductionVar()));
  at.emit<scf::YieldOp>(at.add(count.getRegionIterArg(0), more));

  at.setInsertionPoint(loop);
  SmallVector<Value> carried = loop.getInitArgs();
  carried.push_back(loop.getLowerBound());
  auto compacted = at.emit<scf::ForOp>(zero, count.getResult(0), one, carried);
  at.setInsertionPointToStart(compacted.getBody());
  auto search = at.emit<scf::WhileOp>(type, compacted.getRegionIterArgs().back());
  search->setAttr(search_attribute, at.getUnitAttr());
  Value index = at.createBlock(&search.getBefore(), {}, type, at.where)->getArgument(0);
  at.emit<scf::ConditionOp>(at.negate(is_seen(index)), index);
  index = at.createBlock(&search.getAfter(), {}, type, at.where)->getArgument(0);
  at.emit<scf::YieldOp>(at.add(index, step));

  at.setInsertionPointAfter(search);
  const Value next = at.add(search.getResult(0), step);
  Operation* yield = loop.getBody()->getTerminator();
  yield->insertOperands(yield->getNumOperands(), next);
  SmallVector<Value> arguments{search.getResult(0)};
  llvm::append_range(arguments, compacted.getRegionIterArgs().drop_back());
  IRRewriter builder(at);
  builder.mergeBlocks(loop.getBody(), compacted.getBody(), arguments);
  take_always(branch);
  builder.replaceOp(loop, compacted.getResults().drop_back());
  explain(compacted, "the iterations that multiply are counted before the loop starts");
}

/// Whether anything needs its result, other than further searches.
bool is_needed(scf::WhileOp search) {
  llvm::SetVector<Value> reached(search->result_begin(), search->result_end());
  for (size_t next = 0; next < reached.size(); ++next) {
    for (OpOperand& use : reached[next].getUses()) {
      Operation* user = use.getOwner();
      const bool passes_on = is_control(user) && !user->hasAttr(search_attribute);
      if (passes_on ? successors_of(use).empty()
                    : !user->hasAttr(search_attribute) && (!is_idle(*user) || isa<MmaOp>(user)))
        return true;
      passes_on ? reached.insert_range(successors_of(use))
                : reached.insert_range(user->getResults());
    }
  }
  return false;
}

}  // namespace

void drop_unused_searches(RoleOp role) {
  for (scf::WhileOp search : collect<scf::WhileOp>(role)) {
    if (!search->hasAttr(search_attribute) || is_needed(search)) continue;
    explain(search, "only the producer looks for the next iteration");
    search->replaceAllUsesWith(search.getInits());
    search.erase();
  }
}

void compact_loops(LaunchOp launch) {
  if (!target_of(launch).wgmma || launch.getStages() == 1) return;
  const SmallVector<scf::ForOp> loops = collect<scf::ForOp>(launch);
  for (scf::ForOp loop : llvm::reverse(loops)) {
    scf::IfOp branch = only_branch(loop);
    // Products that only accumulate overlap as they are.
    if (!branch || loop->hasAttr(independent_attribute) || holds<LoopLikeOpInterface>(*branch) ||
        llvm::all_of(collect<MmaOp>(branch), [](MmaOp op) { return comes_from_memory(op.getA()); }))
      continue;
    Operations test;
    if (add_sources(branch.getCondition(), loop, loop.getInductionVar(), test) &&
        llvm::none_of(test, [](Operation* op) { return llvm::any_of(op->getResults(), is_tile); }))
      compact(loop, branch, test.getArrayRef());
  }
}

}  // namespace kiln::ir
