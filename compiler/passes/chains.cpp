#include "compiler/passes/chains.h"

#include "compiler/analysis/flow.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/math.h"
#include "compiler/passes/passes.h"
#include "llvm/ADT/EquivalenceClasses.h"

namespace kiln::ir {

namespace {

bool scales_rows(OpOperand& use) {
  Operation* op = use.getOwner();
  if (!op->hasAttr(mostly_one_attribute) || use.getOperandNumber() != 0) return false;
  auto factors = op->getOperand(1).getDefiningOp<BroadcastOp>();
  return factors && shape_of(factors.getSource()).back() == 1;
}

/// The values of a chain that an operand becomes.
SmallVector<Value> next_in_chain(OpOperand& use, bool past_waits) {
  Operation* op = use.getOwner();
  auto product = dyn_cast<MmaOp>(op);
  const bool passes_on = product ? &use == &product.getAccumulatorMutable() && product.getAsync()
                                 : scales_rows(use) || (past_waits && isa<WaitOp>(op));
  return passes_on ? SmallVector<Value>{op->getResult(0)} : successors_of(use);
}

SmallVector<Chain> find_chains(Block& body, ArrayRef<MmaOp> products, bool past_waits) {
  llvm::EquivalenceClasses<Value> classes;
  llvm::SetVector<Value> pending;
  for (MmaOp product : products) classes.insert(product), pending.insert(product);
  for (size_t next = 0; next < pending.size(); ++next)
    for (OpOperand& use : Value(pending[next]).getUses())
      for (const Value successor : next_in_chain(use, past_waits)) {
        classes.unionSets(pending[next], successor);
        pending.insert(successor);
      }
  llvm::MapVector<Value, Chain> chains;
  for (const Value value : pending) {
    Chain& chain = chains[classes.getLeaderValue(value)];
    chain.values.push_back(value);
    if (auto product = value.getDefiningOp<MmaOp>()) chain.products.push_back(product);
    if (auto scaling = value.getDefiningOp<arith::MulFOp>()) chain.scalings.push_back(scaling);
  }
  body.walk([&](Operation* op) {
    for (OpOperand& use : op->getOpOperands()) {
      if (!is_tile(use.get()) || pending.contains(use.get())) continue;
      const SmallVector<Value> successors = next_in_chain(use, past_waits);
      if (!successors.empty() && pending.contains(successors[0]))
        chains[classes.getLeaderValue(successors[0])].entries.push_back(&use);
    }
  });
  return llvm::to_vector(llvm::make_second_range(chains));
}

bool adds_after_waiting(const Chain& chain) {
  llvm::SetVector<Value> finished;
  for (const Value value : chain.values)
    if (value.getDefiningOp<WaitOp>()) finished.insert(value);
  for (size_t next = 0; next < finished.size(); ++next)
    for (OpOperand& use : Value(finished[next]).getUses())
      finished.insert_range(next_in_chain(use, true));
  return llvm::any_of(chain.products, [&](MmaOp op) { return finished.contains(op); });
}

}  // namespace

bool Chain::is_single(const Liveness& liveness) const {
  SmallVector<Operation*> writers(products.begin(), products.end());
  writers.append(scalings.begin(), scalings.end());
  for (OpOperand* entry : entries)
    if (!isa<MmaOp>(entry->getOwner())) writers.push_back(entry->getOwner());
  llvm::sort(writers);
  return std::ranges::adjacent_find(writers) == writers.end() &&
         llvm::none_of(writers, [&](Operation* writer) {
           return llvm::any_of(values,
                               [&](Value value) { return outlives(liveness, value, writer); });
         });
}

SmallVector<Chain> find_chains(Block& body, ArrayRef<MmaOp> products) {
  return find_chains(body, products, false);
}

void join_chains(Block& body, ArrayRef<MmaOp> products) {
  const Liveness liveness(body.getParentOp());
  SmallVector<Chain> chains = find_chains(body, products, true);
  llvm::erase_if(chains, [&](const Chain& chain) {
    return !adds_after_waiting(chain) || !chain.is_single(liveness);
  });
  for (const Chain& chain : chains) {
    explain(chain.products.back(), "the sum stays in tensor memory until it is read");
    for (Value value : chain.values) {
      SmallVector<OpOperand*> reads;
      for (OpOperand& use : value.getUses())
        if (next_in_chain(use, true).empty()) reads.push_back(&use);
      if (reads.empty()) continue;
      const auto readers = llvm::map_to_vector(reads, std::mem_fn(&OpOperand::getOwner));
      IrBuilder at(span_in(*value.getParentBlock(), readers).first);
      const Value loaded = at.emit<WaitOp>(value, true);
      for (OpOperand* use : reads) use->set(loaded);
    }
    for (const Value value : chain.values)
      if (auto wait = value.getDefiningOp<WaitOp>()) {
        wait.replaceAllUsesWith(wait.getPending());
        wait.erase();
      }
  }
}

}  // namespace kiln::ir
