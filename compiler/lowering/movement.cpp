// Operations that only pick registers: expand-exchanges has left none that needs another thread's.

#include "compiler/lowering/lowering.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace kiln::ir {

namespace {

Value element_at(Lowering& at, Operation* op, Point offset) {
  const auto flat = [&] { return linearize(offset, computeStrides(shape_of(op->getResult(0)))); };
  if (auto permute = dyn_cast<PermuteOp>(op)) {
    const Point own = offset;
    for (auto [to, from] : llvm::enumerate(permute.getOrder())) offset[from] = own[to];
  } else if (isa<ReshapeOp>(op)) {
    offset = delinearize(flat(), computeStrides(shape_of(op->getOperand(0))));
  } else if (auto extract = dyn_cast<ExtractOp>(op)) {
    offset[extract.getAxis()] += extract.getBegin();
  } else if (auto concat = dyn_cast<ConcatOp>(op)) {
    for (Value source : concat.getSources()) {
      const int64_t extent = shape_of(source)[concat.getAxis()];
      if (offset[concat.getAxis()] < extent) return at.register_at(source, offset);
      offset[concat.getAxis()] -= extent;
    }
  } else if (auto assemble = dyn_cast<AssembleOp>(op)) {
    const ArrayRef<int64_t> offsets = assemble.getOffsets();
    const auto* found = llvm::find(offsets, flat());
    if (found == offsets.end())
      fail(op, "from_fragment: the layout leaves elements of the tile out");
    return assemble.getElements()[found - offsets.begin()];
  }
  return at.register_at(op->getOperand(0), offset);
}

}  // namespace

void lower_movement(Lowering& at, Operation* op) {
  if (auto item = dyn_cast<ItemOp>(op)) return at.set(item, at.registers_of(item.getSource()));
  if (auto fragment = dyn_cast<FragmentOp>(op)) {
    const Value tile = fragment.getSource();
    for (auto [element, offset] : llvm::zip(fragment.getElements(), fragment.getOffsets()))
      at.set(element, {at.register_at(tile, delinearize(offset, computeStrides(shape_of(tile))))});
    return;
  }
  const Distribution tile(op->getResult(0).getType());
  auto iota = dyn_cast<IotaOp>(op);
  Value first = iota ? at.first_of(tile)[iota.getAxis()] : Value();
  // Hidden from LLVM, which would hoist every element out of the loop, and fill the registers.
  if (iota && !constant_of(first) && std::ssize(tile.offsets(iota.getAxis())) > 8 &&
      op->getParentOfType<LoopLikeOpInterface>())
    first = at.ptx("mov.b32 $0, $1;", at.getI32Type(), first).front();
  Registers registers;
  for (int64_t reg = 0; reg < tile.register_count(); ++reg) {
    const Point offset = tile.offset_of(reg);
    registers.push_back(iota ? at.add(first, offset[iota.getAxis()]) : element_at(at, op, offset));
  }
  at.set(op->getResult(0), std::move(registers));
}

}  // namespace kiln::ir
