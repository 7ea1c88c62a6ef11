#include "compiler/schedule/stages.h"

#include "compiler/analysis/uses.h"
#include "compiler/schedule/padding.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

/// Whether products can read this part of a stage where it lies.
bool is_coarse(ExtractOp part) {
  return part.getBegin() % 32 == 0 && shape_of(part)[part.getAxis()] % 32 == 0;
}

/// Shared memory for second operands that are computed, and for stores that cannot go in slices.
int64_t other_needs(LaunchOp launch, ArrayRef<LoadOp> staged) {
  int64_t bytes = 0;
  const auto add = [&](Value tile) {
    bytes += product(shape_of(tile)) * bytes_of(getElementTypeOrSelf(tile));
  };
  launch.walk([&](MmaOp op) {
    for (const int side : {0, 1}) {
      Value operand = op->getOperand(side);
      bool transposed = false;
      for (Operation* view = operand.getDefiningOp();
           view &&
           (isa<PermuteOp>(view) || (isa<ExtractOp>(view) && is_coarse(cast<ExtractOp>(view))));
           view = operand.getDefiningOp()) {
        transposed ^= isa<PermuteOp>(view);
        operand = view->getOperand(0);
      }
      auto load = operand.getDefiningOp<LoadOp>();
      const bool fed = load && llvm::is_contained(staged, load) && !has_padding(load);
      const bool restaged =
          fed && side == 1 && (target_of(op).wgmma || target_of(op).tensor_memory) &&
          bytes_of(getElementTypeOrSelf(operand)) != 2 && op.getDtype() != "f32" &&
          op.getDtype() != "f64" && (Access::of(load)->contiguous_axis() == 0) == transposed;
      if (is_tile(operand) && (fed ? restaged : side == 1 || load)) add(operand);
    }
  });
  launch.walk([&](StoreOp store) {
    if (store.getMask() || !store.getIndices().empty()) add(store.getValue());
  });
  return bytes;
}

/// A stage of `buffer`, with its axes in `order`.
Value permuted_stage(OpBuilder& builder, Location where, Value buffer, Value slot,
                     ArrayRef<int> order) {
  auto alloc = buffer.getDefiningOp<AllocOp>();
  SmallVector<Value> origin(order.size() + 1, arith::ConstantIntOp::create(builder, where, 0, 32));
  origin[0] = slot;
  const auto axes = llvm::map_to_vector(order, [](int axis) { return axis + 1; });
  const Point shape =
      llvm::map_to_vector<4>(axes, [&](int axis) { return alloc.getShape()[axis]; });
  return WindowOp::create(
      builder, where,
      builder.getType<WindowType>(RankedTensorType::get(shape, alloc.getType().getElement())),
      buffer, origin, ValueRange(), ValueRange(), Value(), axes);
}

/// Gives products the stage itself, in place of `tile`, a permutation of it or a part of it.
void read_in_place(OpBuilder& builder, Value tile, Value buffer, Value slot, ArrayRef<int> order,
                   const Point& origin) {
  const auto window_on = [&](Value part, const Point& start) {
    return sub_window(
        builder, part.getLoc(), permuted_stage(builder, part.getLoc(), buffer, slot, order),
        llvm::map_to_vector(order, [&](int axis) { return start[axis]; }), shape_of(part));
  };
  for (OpOperand& use : llvm::make_early_inc_range(tile.getUses())) {
    Operation* user = use.getOwner();
    if (isa<MmaOp>(user) && use.getOperandNumber() < 2) use.set(window_on(tile, origin));
    if (auto permute = dyn_cast<PermuteOp>(user)) {
      read_in_place(builder, permute, buffer, slot,
                    llvm::map_to_vector(permute.getOrder(), [&](int axis) { return order[axis]; }),
                    origin);
      if (permute->use_empty()) permute.erase();
    } else if (auto part = dyn_cast<ExtractOp>(user)) {
      Point moved = origin;
      moved[order[part.getAxis()]] += static_cast<int64_t>(part.getBegin());
      if (is_coarse(part)) read_in_place(builder, part, buffer, slot, order, moved);
      // Loaded by itself, a part can have the layout that its users want.
      if (!part->use_empty())
        part.replaceAllUsesWith(load_window(builder, part.getLoc(), window_on(part, moved)));
      part.erase();
    }
  }
}

}  // namespace

int count_stages(LaunchOp launch, ArrayRef<LoadOp> staged, int64_t per_stage, int64_t once,
                 int most, int copies) {
  if (launch.getStages() > 0) return static_cast<int>(launch.getStages());
  const int64_t room = shared_room(target_of(launch), static_cast<int>(launch.getOccupancy())) -
                       copies * (shared_bytes_so_far(launch) + other_needs(launch, staged)) - once;
  return std::min(most, stages_that_fit(room, per_stage));
}

Value new_stages(OpBuilder& builder, LoadOp load, int stages) {
  Point shape(shape_of(load));
  shape.insert(shape.begin(), stages);
  return AllocOp::create(
      builder, load.getLoc(),
      builder.getType<MemoryType>(getElementTypeOrSelf(load.getType()), shape.size()), "stages",
      shape, StorageAttr(), IntegerAttr());
}

Value stage_of(OpBuilder& builder, Location where, Value buffer, Value slot) {
  const auto rank = std::ssize(buffer.getDefiningOp<AllocOp>().getShape()) - 1;
  return permuted_stage(builder, where, buffer, slot, llvm::to_vector(llvm::seq<int>(rank)));
}

void read_from_stage(OpBuilder& builder, LoadOp load, Value buffer, Value slot) {
  const auto rank = std::ssize(shape_of(load));
  read_in_place(builder, load, buffer, slot, llvm::to_vector(llvm::seq<int>(rank)), Point(rank, 0));
  if (!load->use_empty())
    load.replaceAllUsesWith(
        load_window(builder, load.getLoc(), stage_of(builder, load.getLoc(), buffer, slot)));
  load.erase();
}

}  // namespace kiln::ir
