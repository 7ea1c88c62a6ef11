#include "compiler/passes/passes.h"

#include "compiler/ir/facts.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/Iterators.h"
#include "mlir/Transforms/CSE.h"

namespace kiln::ir {

namespace {

/// Merges equal operations and drops unused ones.
void clean(LaunchOp launch) {
  IRRewriter rewriter(launch.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, launch);
  launch.getBody()->walk<WalkOrder::PostOrder, ReverseIterator>([](Operation* op) {
    if (isOpTriviallyDead(op)) op->erase();
  });
}

}  // namespace

ArrayRef<NamedPass> all_passes() {
  static constexpr NamedPass passes[] = {
      {"mark-threads", mark_threads},  // First: folding could hide that a value is a thread's own.
      {"clean", clean},
      {"split-resources", split_resources},
      {"count-loops", count_loops},
      {"fold-indices", fold_indices},
      {"drop-edge-masks", drop_edge_masks},
      {"state-facts", state_facts},
      {"clean", clean},
      {"swap-operands", swap_operands},
      {"choose-warps", choose_warps},
      {"defer-scaling", defer_scaling},
      {"skip-rescaling", skip_rescaling},
      {"split-roles", split_roles},
      {"choose-schedule", choose_schedule},
      {"pipeline-loops", pipeline_loops},  // After warps: it adds the producer's to them.
      {"skip-masks", skip_masks},  // After the rows are split, so that each share has its own test.
      {"lower-pipelines", lower_pipelines},
      {"order-launches", order_launches},  // After pipelining, which makes launches dependent.
      {"clean", clean},
      {"choose-atoms", choose_atoms},
      {"choose-copies", choose_copies},
      {"look-ahead", look_ahead},
      {"place-deferred", place_deferred},
      {"infer-layouts", infer_layouts},  // After pipelining: roles decide who holds a tile.
      {"stage-stores", stage_stores},
      {"expand-exchanges", expand_exchanges},
      {"clean", clean},
      {"count-waits", count_waits},  // After everything that adds a copy or moves a wait.
      {"place-accumulators", place_accumulators},
      {"choose-storage", choose_storage},
      {"allocate-shared", allocate_shared},
      {"allocate-tensor-memory", allocate_tensor_memory},
      {"place-barriers", place_barriers},  // After allocation: reused bytes are hazards too.
      {"prefetch-early", prefetch_early},  // After barriers, which must not take these for writes.
      {"lower-math", lower_math},
      {"lower-tiles", lower_tiles},
      {"prepare-divisors", prepare_divisors},
      {"outline-kernel", outline_kernel},
  };
  return passes;
}

void explain(Operation* op, const std::string& decision) { emitRemark(op->getLoc(), decision); }

}  // namespace kiln::ir
