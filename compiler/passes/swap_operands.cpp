// Only a warpgroup's left operand can be in registers. A loop that computes the right one, such as
// a weight that it dequantises, would store that and wait at a barrier in each iteration. So it
// sums the transposed product instead.
//
//   %c = scf.for ... {                  %t = scf.for ... {
//     kiln.mma %x, f(%w), %acc }   =>     kiln.mma f(%w)', %x', %acc' }
//                                       %c = %t'

#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/split_roles.h"

namespace kiln::ir {

namespace {

bool gains_by_swapping(MmaOp op) {
  const ArrayRef<int64_t> shape = shape_of(op);
  // Shared memory can be read across its rows only in 16-bit elements.
  const bool is_half = op.getDtype() == "f16" || op.getDtype() == "bf16";
  return is_half && !op.getAtom() && !op.getAsync() && !op.getPositions() && is_tile(op.getA()) &&
         comes_from_memory(op.getA()) && !comes_from_memory(op.getB()) && shape.size() == 2 &&
         shape[1] % 64 == 0 && shape[0] % 8 == 0 && shape[0] <= 256;
}

Value transposed(IrBuilder at, Value tile) {
  const ArrayRef<int64_t> shape = shape_of(tile);
  const Type type = RankedTensorType::get({shape[1], shape[0]}, getElementTypeOrSelf(tile));
  if (auto splat = tile.getDefiningOp<SplatOp>()) return at.emit<SplatOp>(type, splat.getSource());
  return at.emit<PermuteOp>(type, tile, ArrayRef{1, 0});
}

}  // namespace

void swap_operands(LaunchOp launch) {
  // With several products, the others' layouts matter too, and so do an author's.
  const SmallVector<MmaOp> products = collect<MmaOp>(launch);
  if (!target_of(launch).wgmma || products.size() != 1 || !gains_by_swapping(products.front()) ||
      holds<RoleOp, ArrangeOp, AssembleOp, FragmentOp>(*launch) || count_marked_roles(launch) > 1)
    return;
  MmaOp op = products.front();
  auto loop = dyn_cast<scf::ForOp>(op->getParentOp());
  auto sum = dyn_cast<BlockArgument>(op.getAccumulator());
  OpOperand* yielded = loop && sum ? loop.getTiedLoopYieldedValue(sum) : nullptr;
  if (!yielded || yielded->get() != op || !sum.hasOneUse() || !op->hasOneUse()) return;

  OpOperand& first = *loop.getTiedLoopInit(sum);
  first.set(transposed(IrBuilder(loop), first.get()));
  const Value a = op.getA(), b = op.getB();
  op.getAMutable().assign(transposed(IrBuilder(op), b));
  op.getBMutable().assign(transposed(IrBuilder(op), a));
  Value total = loop.getTiedLoopResult(sum);
  for (Value tile : {Value(sum), Value(op), total}) tile.setType(first.get().getType());
  const Value result = transposed(IrBuilder::after(loop), total);
  total.replaceAllUsesExcept(result, result.getDefiningOp());
  explain(op, "the product is transposed, so that its right operand stays in registers");
}

}  // namespace kiln::ir
