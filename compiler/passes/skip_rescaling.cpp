// Lets warps skip the scaling of an accumulator's rows where all their factors are 1, as they
// mostly are in a running softmax. The test costs a few instructions, and the scaling one for each
// register.
//
//   %scaled = arith.mulf %acc, <factors>     =>     %scaled = arith.mulf ... {kiln.mostly_one}
//   kiln.mma %a, %b, %scaled

#include "compiler/analysis/flow.h"
#include "compiler/ir/math.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

void skip_rescaling(LaunchOp launch) {
  constexpr int64_t fewest_registers = 32;
  const auto is_by_rows = [](Value factors) {
    auto broadcast = factors.getDefiningOp<BroadcastOp>();
    return broadcast && shape_of(broadcast.getSource()).back() == 1;
  };
  // A factor that comes from the inputs alone, such as a decay, is hardly ever 1.
  const auto follows_state = [](Value factors, Operation* loop) {
    auto counted = dyn_cast<scf::ForOp>(loop);
    Operations sources;
    return !add_sources(factors, loop, counted ? counted.getInductionVar() : Value(), sources);
  };
  for (MmaOp product : collect<MmaOp>(launch)) {
    auto scaled = product.getAccumulator().getDefiningOp<arith::MulFOp>();
    if (!scaled || !getElementTypeOrSelf(scaled.getType()).isF32() ||
        scaled->hasAttr(rounding_attribute) || scaled->hasAttr(flush_attribute) ||
        !suits_warpgroups(product, Team(product).warps) ||
        words_in(scaled) < fewest_registers * Team(product).threads())
      continue;
    if (is_by_rows(scaled.getLhs())) scaled->setOperands({scaled.getRhs(), scaled.getLhs()});
    if (isa<BlockArgument>(scaled.getLhs()) && is_by_rows(scaled.getRhs()) &&
        follows_state(scaled.getRhs(), owner_of(scaled.getLhs())))
      scaled->setAttr(mostly_one_attribute, UnitAttr::get(launch.getContext()));
  }
}

}  // namespace kiln::ir
