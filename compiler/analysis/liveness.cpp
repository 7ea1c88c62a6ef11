#include "compiler/analysis/liveness.h"

namespace kiln::ir {

ProgramOrder::ProgramOrder(LaunchOp launch) {
  int next = 0;
  launch->walk([&](Operation* op, const WalkStage& stage) {
    if (stage.isBeforeAllRegions()) spans_[op].first = next++;
    if (stage.isAfterAllRegions()) spans_[op].second = next - 1;
  });
}

bool outlives(Value value, Operation* point) {
  Operation* start = value.getParentBlock()->findAncestorOpInBlock(*point);
  if (!start || (value.getDefiningOp() && !value.getDefiningOp()->isBeforeInBlock(start)))
    return false;
  return llvm::any_of(value.getUsers(), [&](Operation* user) {
    for (Block* block = value.getParentBlock();;) {
      Operation *at = block->findAncestorOpInBlock(*point),
                *use = block->findAncestorOpInBlock(*user);
      if (!at || !use) return false;  // They are in different branches.
      if (at != use) return at->isBeforeInBlock(use);
      if (at == point) return user != point;
      if (isa<LoopLikeOpInterface>(at)) return true;
      block = &at->getRegion(!at->getRegion(0).isAncestor(point->getParentRegion())).front();
    }
  });
}

}  // namespace kiln::ir
