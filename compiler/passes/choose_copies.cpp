#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Whether the shared side can be laid out so that the copy's runs are contiguous and aligned.
bool runs_line_up(const Access& global, const Access& shared, int64_t bytes) {
  const int inner = global.contiguous_axis();
  AllocOp alloc = shared.alloc;
  return inner >= 0 && fixed_inner_axis(alloc) == shared.axes[inner] &&
         global.shape[inner] * global.bytes % bytes == 0 &&
         alloc.getShape()[shared.axes[inner]] * global.bytes % bytes == 0 &&
         known_multiple(shared.origin[shared.axes[inner]]) * global.bytes % bytes == 0;
}

/// Whether an edge can cut off only the end of a run of 16 bytes, which `cp.async` fills with
/// zeros.
bool runs_start_inside(Access global) {
  const int inner = global.contiguous_axis(), axis = global.axes[inner], run = 16 / global.bytes;
  return global.edge_multiple(inner) % run == 0 ||
         (!global.index_on(axis) && is_multiple_of(global.origin[axis], run) &&
          is_multiple_of(global.window.getBegin()[axis], run));
}

/// The first element of a tile of indices, as a scalar.
Value first_element(OpBuilder& builder, Value tile) {
  if (!is_tile(tile)) return tile;
  Operation* op = tile.getDefiningOp();
  const Type type = getElementTypeOrSelf(tile);
  if (isa_and_nonnull<SplatOp, BroadcastOp, ReshapeOp>(op))
    return first_element(builder, op->getOperand(0));
  if (!op || !(isa<IotaOp>(op) || op->hasTrait<OpTrait::Elementwise>()))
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
  OpBuilder builder(copy);
  const Location where = copy.getLoc();
  const Value tile = load_window(builder, where, copy.getSource());
  auto load = tile.getDefiningOp<LoadOp>();
  load.getIndicesMutable().assign(copy.getIndices());
  load.setIndexAxes(copy.getIndexAxes());
  if (copy.getMask()) load.getMaskMutable().assign(copy.getMask());
  if (copy.getAdd()) {
    AtomicOp::create(builder, where, tile.getType(), copy.getDestination(), ValueRange(), Value(),
                     tile, Value(), Update::add, Ordering::relaxed, Reach::gpu);
  } else {
    store_window(builder, where, copy.getDestination(), tile);
  }
  if (copy.getBarriers())
    ArriveOp::create(builder, where, copy.getBarriers(), copy.getIndex(), Value(), false, true);
  copy.getToken().replaceAllUsesWith(NoTokenOp::create(builder, where, copy.getType()));
  copy.erase();
}

}  // namespace

void choose_copies(LaunchOp launch) {
  for (CopyOp copy : collect<CopyOp>(launch)) {
    if (copy.getEngine() == Engine::tma || copy.getEngine() == Engine::cp_async) continue;
    const Access source = Access::source_of(copy), destination(copy.getDestination());
    const bool loads = static_cast<bool>(source.global);
    const Access &global = loads ? source : destination, &shared = loads ? destination : source;

    std::string why_not = copy.getEngine() == Engine::no_tma ? "the author said so"
                          : loads && !copy.getBarriers()     ? "it has no barrier"
                                                             : "";
    if (why_not.empty() && tma_axes(global, &why_not) && !runs_line_up(global, shared, 16))
      why_not = "the shared tensor's rows do not line up with it";
    if (why_not.empty() && !loads &&
        global.edge_multiple(global.contiguous_axis()) * global.bytes % 16 != 0)
      why_not = "it would write past the end of a row that is no multiple of 16 bytes";
    if (why_not.empty()) {
      copy.setEngine(Engine::tma);
      // Only data-centre cards multicast in hardware.
      const bool can_multicast = target_of(launch).wgmma || target_of(launch).tensor_memory;
      copy.setMulticast(copy.getMulticast() && can_multicast && launch.getCluster() > 1 &&
                        source.indices.empty());
      OpBuilder builder(copy);
      for (OpOperand& index : copy.getIndicesMutable())
        index.set(first_element(builder, index.get()));
      explain(copy, source.indices.empty() ? "copy by TMA" : "copy by TMA, as im2col");
      continue;
    }
    if (copy.getPerThread())
      fail(copy, "copy: a single thread can only start a TMA copy, and here {}", why_not);
    copy.setMulticast(false);
    const int inner = global.contiguous_axis();
    if (loads && runs_line_up(global, shared, 16) && global.is_regular_along(inner) &&
        global.run_alignment(inner) == 16 && runs_start_inside(global)) {
      copy.setEngine(Engine::cp_async);
      explain(copy, "copy by cp.async, not TMA: " + why_not);
    } else {
      explain(copy, "copy through registers, not TMA: " + why_not);
      through_registers(copy);
    }
  }
}

}  // namespace kiln::ir
