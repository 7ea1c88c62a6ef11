// TMA is slow to zero the rows of a tile that lie past its tensor's end. A loop along those rows
// need do so only the first time round its ring, since nothing overwrites the zeros:
//
//   scf.for %k {                       scf.for %k {
//     kiln.copy <a[i, %k]>, %stage  =>   scf.if %k < 4 { kiln.copy <a[i, %k]>, %stage }
//   }                                    else { kiln.copy <a[i, %k]>, %stage {kiln.unpadded} } }

#include "compiler/schedule/edge_rows.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/tma.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"

namespace kiln::ir {

namespace {

/// Each may take a second tensor map, of which a launch has 24.
constexpr size_t most_copies = 8;

bool is_invariant(Value value, scf::ForOp loop) {
  Operations sources;
  return add_sources(value, loop, nullptr, sources) && llvm::all_of(sources, isMemoryEffectFree);
}

bool fills_stages_in_turn(CopyOp copy, scf::ForOp loop) {
  auto acquire = copy.getIndex().getDefiningOp<AcquireOp>();
  if (!acquire || acquire->getParentOp() != loop || Team(copy).copies > 1) return false;
  const auto also_moves_ring = [&](AcquireOp other) {
    return other != acquire && other.getPipeline() == acquire.getPipeline() &&
           other.getSide() == Side::producer;
  };
  const Access stage(copy.getDestination());
  return llvm::none_of(collect<AcquireOp>(loop), also_moves_ring) &&
         llvm::all_of(stage.origin,
                      [&](Value v) { return v == acquire.getSlot() || constant_of(v); }) &&
         llvm::none_of(touches_on(stage.alloc),
                       [&](const Touch& touch) { return touch.writes && touch.op != copy; });
}

}  // namespace

bool repeats_padding(CopyOp copy, LaunchOp launch) {
  auto loop = dyn_cast<scf::ForOp>(copy->getParentOp());
  if (!loop || constant_of(loop.getStep()) != 1 || copy->hasAttr(unpadded_attribute) ||
      copy.getEngine() != Engine::any || (copy.getMulticast() && can_multicast(launch)) ||
      !copy->use_empty() || collect<CopyOp>(launch).size() > most_copies)
    return false;
  const Access source = Access::source_of(copy);
  // Products of 64-bit elements are slow enough to hide the padding, and have no registers to
  // spare.
  if (source.bytes == 8 || !source.indices.empty() || !TmaFit(source, false).certain())
    return false;
  for (int axis = 0; axis < source.rank(); ++axis) {
    if (axis == source.contiguous_axis() || source.shape[axis] == 1) continue;
    const int root_axis = source.axes[axis];
    WindowOp window = source.window;
    // A few rows are not worth a map, and one that ends early has no short boxes.
    return source.shape[axis] >= 8 && source.edge_multiple(axis) % source.shape[axis] != 0 &&
           window.getEnd()[root_axis] == GlobalOp(source.global).getExtents()[root_axis] &&
           is_invariant(source.origin[root_axis], loop) && fills_stages_in_turn(copy, loop);
  }
  return false;
}

void pad_once(CopyOp copy, int stages) {
  auto loop = cast<scf::ForOp>(copy->getParentOp());
  IrBuilder at(copy);
  auto branch = at.emit<scf::IfOp>(
      at.below(at.sub(loop.getInductionVar(), loop.getLowerBound()), stages), true);
  at.setInsertionPointToStart(branch.elseBlock());
  at.clone(*copy)->setAttr(unpadded_attribute, at.getUnitAttr());
  copy->moveBefore(branch.thenYield());
}

}  // namespace kiln::ir
