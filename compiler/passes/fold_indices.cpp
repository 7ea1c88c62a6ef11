// Turns a tile of indices that only counts up into an axis of the window. An access by indices
// moves one element at a time, and one along a window's axis can be wide, or TMA's.
//
//   gather(x, {rows, k * 64 + iota({1, 64}, 1)})
//   =>   load(x.window({1, 64}, {0, k * 64}).take(0, rows))

#include "compiler/analysis/access.h"
#include "compiler/analysis/ramps.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// The first element of a tile that is a `Ramp`.
Value first_of(IrBuilder& at, Value ramp) {
  if (!is_tile(ramp)) return ramp;
  Operation* op = ramp.getDefiningOp();
  if (isa<IotaOp>(op)) return at.constant(getElementTypeOrSelf(ramp), 0);
  const Value first = first_of(at, op->getOperand(0));
  if (isa<arith::AddIOp>(op)) return at.add(first, first_of(at, op->getOperand(1)));
  if (isa<arith::SubIOp>(op)) return at.sub(first, first_of(at, op->getOperand(1)));
  return at.resize(first, getElementTypeOrSelf(ramp));
}

/// The tile's one axis along which `index` changes, if it counts up by one there; or -1.
int counting_axis(Value index, const Access& access, const Linearizer& forms) {
  const std::optional<Ramp> ramp =
      Ramp::of(index, llvm::to_vector(llvm::seq<int>(access.rank())), access.rank(), forms);
  if (!ramp || llvm::count(ramp->steps, 0) != access.rank() - 1) return -1;
  const auto* one = llvm::find(ramp->steps, 1);
  if (one == ramp->steps.end()) return -1;
  return static_cast<int>(one - ramp->steps.begin());
}

template <class Op>
void fold(Op op, const Linearizer& forms) {
  Access access = *Access::of(op);
  if (!access.global || access.window.getAligned() || !access.sweeps().empty()) return;
  SmallVector<int> axes(access.axes), kept_axes;
  SmallVector<Value> kept;
  SmallVector<std::pair<Value, int>> folded;
  for (auto [index, root_axis] : llvm::zip(access.indices, access.index_axes)) {
    const int along = counting_axis(index, access, forms);
    // A narrow index wraps around where a wider coordinate would go on.
    const bool wraps = bytes_of(getElementTypeOrSelf(index)) <
                       std::max(bytes_of(access.origin[root_axis].getType()),
                                bytes_of(access.global.getExtents()[root_axis].getType()));
    if (along >= 0 && axes[along] < 0 && !llvm::is_contained(axes, root_axis) && !wraps) {
      axes[along] = root_axis;
      folded.emplace_back(index, root_axis);
    } else {
      kept.push_back(index), kept_axes.push_back(root_axis);
    }
  }
  // Nothing is gained unless the access then has runs of neighbours.
  access.axes = axes, access.indices = kept, access.index_axes = kept_axes, access.mask = {};
  const int contiguous = access.contiguous_axis();
  if (folded.empty() || contiguous < 0 || !access.is_regular_along(contiguous)) return;

  IrBuilder at(op);
  for (auto [index, root_axis] : folded)
    access.origin[root_axis] = at.add(access.origin[root_axis], first_of(at, index));
  auto window = cast<WindowOp>(at.clone(*access.window));
  window.getOriginMutable().assign(access.origin);
  window.setAxes(axes);
  op.getWindowMutable().assign(window);
  op.getIndicesMutable().assign(kept);
  op.setIndexAxes(kept_axes);
  explain(op, "indices that only count up are an axis of the tile");
}

}  // namespace

void fold_indices(LaunchOp launch) {
  const Linearizer forms(launch->getParentOfType<ProgramOp>());
  launch.walk([&](LoadOp op) { fold(op, forms); });
  launch.walk([&](StoreOp op) { fold(op, forms); });
  launch.walk([&](AtomicOp op) { fold(op, forms); });
}

}  // namespace kiln::ir
