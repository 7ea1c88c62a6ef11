#include "compiler/schedule/stages.h"

#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

/// Whether products can read this part of a stage where it lies.
bool is_coarse(ExtractOp part) {
  return part.getBegin() % 32 == 0 && shape_of(part)[part.getAxis()] % 32 == 0;
}

/// A stage of `buffer`, with its axes in `order`.
Value permuted_stage(IrBuilder& at, Value buffer, Value slot, ArrayRef<int> order) {
  auto alloc = buffer.getDefiningOp<AllocOp>();
  SmallVector<Value> origin(order.size() + 1, at.i32(0));
  origin[0] = slot;
  const auto axes = llvm::map_to_vector(order, [](int axis) { return axis + 1; });
  return new_window(at, buffer, origin, axes,
                    llvm::map_to_vector(axes, [&](int axis) { return alloc.getShape()[axis]; }));
}

/// Gives products the stage itself, in place of `tile`, a permutation of it or a part of it.
void read_in_place(IrBuilder& at, Value tile, Value buffer, Value slot, ArrayRef<int> order,
                   const Point& origin) {
  const auto window_on = [&](Value part, const Point& start) {
    at.where = part.getLoc();
    return sub_window(at, permuted_stage(at, buffer, slot, order),
                      llvm::map_to_vector(order, [&](int axis) { return start[axis]; }),
                      shape_of(part));
  };
  for (OpOperand& use : llvm::make_early_inc_range(tile.getUses())) {
    Operation* user = use.getOwner();
    if (isa<MmaOp>(user) && use.getOperandNumber() < 2) use.set(window_on(tile, origin));
    if (auto permute = dyn_cast<PermuteOp>(user)) {
      read_in_place(at, permute, buffer, slot,
                    llvm::map_to_vector(permute.getOrder(), [&](int axis) { return order[axis]; }),
                    origin);
      if (permute->use_empty()) permute.erase();
    } else if (auto part = dyn_cast<ExtractOp>(user)) {
      Point moved = origin;
      moved[order[part.getAxis()]] += static_cast<int64_t>(part.getBegin());
      if (is_coarse(part)) read_in_place(at, part, buffer, slot, order, moved);
      // Loaded by itself, a part can have the layout that its users want, and takes no registers
      // before they need it. An inner loop would only load it again.
      const bool is_repeated = part->getParentOfType<LoopLikeOpInterface>() !=
                               at.getInsertionPoint()->getParentOfType<LoopLikeOpInterface>();
      IrBuilder here = is_repeated ? at : IrBuilder(part);
      if (!part->use_empty()) part->replaceAllUsesWith(load_window(here, window_on(part, moved)));
      part.erase();
    }
  }
}

}  // namespace

SharedRoom room_with(LaunchOp launch, const Schedule& schedule, int stages) {
  // The other fields are left out, as they would change the host program or take no room.
  const Schedule tried{.alternate = schedule.alternate,
                       .occupancy = schedule.occupancy,
                       .split = schedule.split,
                       .hold = schedule.hold,
                       .overlap = schedule.overlap,
                       .epilogue = schedule.epilogue,
                       .stages = stages,
                       .lags = schedule.lags};
  return measure_room(launch, pipeline_loops, [&](LaunchOp trial) {
    trial->setAttr(schedule_attribute, tried.to_attribute(trial.getContext()));
  });
}

StageRoom::StageRoom(LaunchOp launch, int64_t per_stage, int64_t once)
    : asked_(static_cast<int>(launch.getStages())),
      per_stage_(per_stage),
      all_(shared_room(target_of(launch), static_cast<int>(launch.getOccupancy())) - once) {
  const Schedule schedule = Schedule::of(launch);
  tried_ = schedule.fewest_stages();
  if (asked_ > 0) return;
  launch->setAttr(fitted_attribute, UnitAttr::get(launch.getContext()));
  room_ = room_with(launch, schedule, tried_);
}

int StageRoom::stages(int most, int copies, int64_t taken) const {
  if (asked_ > 0) return asked_;
  const auto beside_consumers = [&](int64_t left) {
    return all_ - taken - copies * std::max<int64_t>(0, all_ - left - tried_ * per_stage_);
  };
  const int64_t room = beside_consumers(room_.without_slices);
  // A product that runs on holds two stages, so a fourth doubles those in flight. That is worth
  // slices of half the size, and the fewest stages that work are worth any.
  const auto beside_halves = std::min<int64_t>(4, (room - epilogue_bytes / 2) / per_stage_);
  return std::min(
      {most, std::max({stages_that_fit(room, per_stage_), static_cast<int>(beside_halves), tried_}),
       static_cast<int>(beside_consumers(room_.with_thinnest_slices) / per_stage_)});
}

Value new_stages(IrBuilder at, LoadOp load, int stages) {
  Point shape(shape_of(load));
  shape.insert(shape.begin(), stages);
  at.where = load.getLoc();
  const Value buffer = new_alloc(at, "stages", shape, getElementTypeOrSelf(load.getType()));
  buffer.getDefiningOp()->setAttr(stages_attribute, at.getUnitAttr());
  return buffer;
}

Value stage_of(IrBuilder& at, Value buffer, Value slot) {
  const auto rank = std::ssize(buffer.getDefiningOp<AllocOp>().getShape()) - 1;
  return permuted_stage(at, buffer, slot, llvm::to_vector(llvm::seq<int>(rank)));
}

SmallVector<Operation*> readers_of_stage(Value slot) {
  SmallVector<Operation*> readers;
  for (Operation* window : slot.getUsers())
    if (isa<WindowOp>(window)) llvm::append_range(readers, window->getUsers());
  return readers;
}

CopyOp copy_to_stage(IrBuilder at, LoadOp load, const IRMapping& values, Value buffer, Value slot) {
  const auto repeated = [&](Value v) { return v ? values.lookupOrDefault(v) : v; };
  at.where = load.getLoc();
  return at.emit<CopyOp>(at.getType<TokenType>(), repeated(load.getWindow()),
                         stage_of(at, buffer, slot), Value(), Value(),
                         load.getNoTma() ? Engine::no_tma : Engine::any, load.getCaching(), false,
                         false, false, false, llvm::map_to_vector(load.getIndices(), repeated),
                         repeated(load.getMask()), load.getIndexAxes());
}

void read_from_stage(IrBuilder at, LoadOp load, Value buffer, Value slot, bool hold) {
  const auto rank = std::ssize(shape_of(load));
  if (!hold)
    read_in_place(at, load, buffer, slot, llvm::to_vector(llvm::seq<int>(rank)), Point(rank, 0));
  at.where = load.getLoc();
  if (!load->use_empty()) {
    const LoadOp staged = load_window(at, stage_of(at, buffer, slot));
    staged->setDiscardableAttrs(load->getDiscardableAttrDictionary());
    if (hold) staged->setAttr(held_attribute, at.getUnitAttr());
    load->replaceAllUsesWith(staged);
  }
  load.erase();
}

}  // namespace kiln::ir
