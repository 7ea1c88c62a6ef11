// Gives each `copy` to TMA, or else to `cp.async`, or else turns it into a load and a store. Where
// only the run can show that TMA fits, the kernel tests it:
//
//   kiln.copy <x[%row, %column]>, %stage     =>     scf.if (%column % 8 == 0) {
//                                                     kiln.copy ... {engine = tma}
//                                                   } else { kiln.load ...; kiln.store ... }

#include "compiler/analysis/tma.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Whether the shared side can be laid out so that the copy's runs are contiguous and aligned.
bool runs_line_up(const Access& global, const Access& shared) {
  constexpr int bytes = 16;
  const int inner = global.contiguous_axis();
  AllocOp alloc = shared.alloc;
  return inner >= 0 && fixed_inner_axis(alloc) == shared.axes[inner] &&
         global.shape[inner] * global.bytes % bytes == 0 &&
         alloc.getShape()[shared.axes[inner]] * global.bytes % bytes == 0 &&
         known_multiple(shared.origin[shared.axes[inner]]) * global.bytes % bytes == 0;
}

/// The first element of a tile of indices, as a scalar.
Value first_element(OpBuilder& builder, Value tile) {
  if (!is_tile(tile)) return tile;
  Operation* op = tile.getDefiningOp();
  const Type type = getElementTypeOrSelf(tile);
  if (isa_and_nonnull<SplatOp, BroadcastOp, ReshapeOp>(op))
    return first_element(builder, op->getOperand(0));
  if (!op || !(isa<IotaOp>(op) || is_elementwise(op)))
    fail(tile.getLoc(), "copy: these are not the indices of patches");
  const OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPoint(op);
  if (isa<IotaOp>(op)) return arith::ConstantIntOp::create(builder, op->getLoc(), type, 0);
  IRMapping scalars;
  for (const Value operand : op->getOperands())
    scalars.map(operand, first_element(builder, operand));
  Value scalar = builder.clone(*op, scalars)->getResult(0);
  scalar.setType(type);
  return scalar;
}

void through_registers(CopyOp copy) {
  IrBuilder at(copy);
  LoadOp load = load_window(at, copy.getSource());
  const Value tile = load;
  load.getIndicesMutable().assign(copy.getIndices());
  load.setIndexAxes(copy.getIndexAxes());
  if (copy.getMask()) load.getMaskMutable().assign(copy.getMask());
  if (copy.getAdd()) {
    at.emit<AtomicOp>(tile.getType(), copy.getDestination(), ValueRange(), Value(), tile, Value(),
                      Update::add, Ordering::relaxed, Reach::gpu);
  } else {
    store_window(at, copy.getDestination(), tile);
  }
  if (copy.getBarriers())
    at.emit<ArriveOp>(copy.getBarriers(), copy.getIndex(), Value(), false, true);
  copy.getToken().replaceAllUsesWith(at.emit<NoTokenOp>());
  copy.erase();
}

/// Gives `copy` the best way but TMA.
void choose_without_tma(CopyOp copy, const std::string& why_not) {
  const Access source = Access::source_of(copy), destination(copy.getDestination());
  copy.setMulticast(false);
  if (source.global && suits_cp_async(source) && runs_line_up(source, destination)) {
    copy.setEngine(Engine::cp_async);
    explain(copy, "copy by cp.async" + why_not);
  } else {
    explain(copy, "copy through registers" + why_not);
    through_registers(copy);
  }
}

/// Puts a load under the test that its fit asks for, with a window that leaves out the edges
/// that it has tested. Gives the load's twin in the other branch.
CopyOp split_by_test(CopyOp copy, const TmaFit& fit) {
  Access source(copy.getSource());
  WindowOp window = source.window;
  using enum arith::CmpIPredicate;
  IrBuilder at(copy);
  Value fits;
  SmallVector<Value> begins = window.getBegin(), ends = window.getEnd();
  for (const int axis : fit.begins_to_test) {
    const Value begin = std::exchange(begins[axis], at.zero(at.getI64Type()));
    fits = at.both(fits, at.compare(sle, at.wide(begin), source.origin[axis]));
  }
  for (const int axis : fit.ends_to_test) {
    const Value end = at.wide(std::exchange(ends[axis], source.global.getExtents()[axis]));
    fits = at.both(fits,
                   at.compare(sle, source.origin[axis], at.add(end, -source.extent_along(axis))));
  }
  if (fit.tests_alignment) {
    const Value first = source.origin[source.axes[source.contiguous_axis()]];
    fits = at.both(fits, at.equal(at.bit_and(first, 16 / source.bytes - 1), 0));
  }

  auto branch = at.emit<scf::IfOp>(fits, true);
  at.setInsertionPointToStart(branch.elseBlock());
  auto twin = cast<CopyOp>(at.clone(*copy));
  copy->moveBefore(branch.thenYield());
  at.setInsertionPoint(copy);
  auto tested = cast<WindowOp>(at.clone(*window));
  tested.getBeginMutable().assign(begins);
  tested.getEndMutable().assign(ends);
  copy.getSourceMutable().assign(tested);
  return twin;
}

/// Why TMA cannot make the copy, even after a test; empty if it can.
std::string obstacle_to_tma(CopyOp copy, const TmaFit& fit, const Access& global, Access shared) {
  const bool loads = copy.getSource().getDefiningOp<WindowOp>() == global.window;
  if (copy.getEngine() == Engine::no_tma) return "the author said so";
  if (!fit.possible()) return fit.why_not;
  if (loads && !copy.getBarriers()) return "it has no barrier";
  if (!runs_line_up(global, shared)) return "the shared tensor's rows do not line up with it";
  // TMA can reach any whole stage that the compiler lays out, but not every window of an author's.
  const bool is_whole = !shared.alloc.getStorage() &&
                        llvm::all_of(llvm::zip(shared.axes, shared.shape), [&](auto side) {
                          return std::get<0>(side) < 0 ||
                                 shared.alloc.getShape()[std::get<0>(side)] == std::get<1>(side);
                        });
  if (!fit.certain() && (copy.getPerThread() || !is_whole || !copy->use_empty()))
    return "its place may be unaligned, or cross the edge of a slice";
  return "";
}

}  // namespace

void choose_copies(LaunchOp launch) {
  for (CopyOp copy : collect<CopyOp>(launch)) {
    if (copy.getEngine() == Engine::tma || copy.getEngine() == Engine::cp_async) continue;
    const Access source = Access::source_of(copy), destination(copy.getDestination());
    const bool loads = static_cast<bool>(source.global);
    const Access &global = loads ? source : destination, &shared = loads ? destination : source;
    const TmaFit fit(global, !loads);
    if (const std::string why_not = obstacle_to_tma(copy, fit, global, shared); !why_not.empty()) {
      if (copy.getPerThread())
        fail(copy, "copy: a single thread can only start a TMA copy, and here {}", why_not);
      choose_without_tma(copy, ", not TMA: " + why_not);
      continue;
    }
    explain(copy, source.indices.empty() ? "copy by TMA" : "copy by TMA, as im2col");
    if (!fit.certain())
      choose_without_tma(split_by_test(copy, fit),
                         fit.tests_alignment ? " instead, when its rows turn out to be unaligned"
                                             : " instead, when it crosses the edge of a slice");
    copy.setEngine(Engine::tma);
    copy.setMulticast(copy.getMulticast() && can_multicast(launch) && source.indices.empty());
    OpBuilder builder(copy);
    for (OpOperand& index : copy.getIndicesMutable())
      index.set(first_element(builder, index.get()));
  }
}

}  // namespace kiln::ir
