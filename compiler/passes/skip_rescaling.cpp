// Lets warps skip the scaling of an accumulator's rows where all their factors are 1, as they
// mostly are in a running softmax. The test costs a few instructions, and the scaling one for each
// register.
//
//   %scaled = arith.mulf %acc, <factors>     =>     %scaled = arith.mulf ... {kiln.mostly_one}
//   kiln.mma %a, %b, %scaled

#include "compiler/ir/facts.h"
#include "compiler/ir/math.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

void skip_rescaling(LaunchOp launch) {
  constexpr int64_t fewest_registers = 32;
  const auto is_by_rows = [](Value factors) {
    auto broadcast = factors.getDefiningOp<BroadcastOp>();
    return broadcast && shape_of(broadcast.getSource()).back() == 1;
  };
  for (MmaOp product : collect<MmaOp>(launch)) {
    auto scaled = product.getAccumulator().getDefiningOp<arith::MulFOp>();
    if (!scaled || !getElementTypeOrSelf(scaled.getType()).isF32() ||
        scaled->hasAttr(rounding_attribute) || scaled->hasAttr(flush_attribute) ||
        !suits_warpgroups(product, Team(product).warps) ||
        words_in(scaled) < fewest_registers * Team(product).threads())
      continue;
    if (is_by_rows(scaled.getLhs())) scaled->setOperands({scaled.getRhs(), scaled.getLhs()});
    if (isa<BlockArgument>(scaled.getLhs()) && is_by_rows(scaled.getRhs()))
      scaled->setAttr(mostly_one_attribute, UnitAttr::get(launch.getContext()));
  }
}

}  // namespace kiln::ir
