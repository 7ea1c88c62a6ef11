// Control flow carries registers instead of tiles: each operation is made again with more operands.

#include "compiler/lowering/lowering.h"

namespace kiln::ir {

namespace {

int64_t per_register(Value tile) { return 32 / getElementTypeOrSelf(tile).getIntOrFloatBitWidth(); }

/// 8 and 16-bit elements cross an edge several to a register.
bool travels_packed(Value value) {
  return is_tile(value) && (per_register(value) == 2 || per_register(value) == 4) &&
         Distribution(value.getType()).register_count() % per_register(value) == 0;
}

SmallVector<Type> flat_types(ValueRange values) {
  SmallVector<Type> types;
  for (Value value : values) {
    if (isa<TokenType>(value.getType())) continue;
    const int64_t count = is_tile(value) ? Distribution(value.getType()).register_count() : 1;
    if (travels_packed(value)) {
      types.append(count / per_register(value), IntegerType::get(value.getContext(), 32));
    } else {
      types.append(count, getElementTypeOrSelf(value));
    }
  }
  return types;
}

SmallVector<Value> flatten(Lowering& at, ValueRange values) {
  SmallVector<Value> flat;
  for (Value value : values)
    flat.append(travels_packed(value) ? at.pack(at.registers_of(value)) : at.registers_of(value));
  return flat;
}

void bind(Lowering& at, ValueRange values, ValueRange flat) {
  for (Value value : values) {
    const int64_t count = std::ssize(flat_types(value));
    const ValueRange own = flat.take_front(count);
    flat = flat.drop_front(count);
    at.set(value, travels_packed(value)
                      ? at.unpack(own, getElementTypeOrSelf(value), per_register(value) * count)
                      : Registers(own));
  }
}

}  // namespace

void lower_control(Lowering& at, Operation* op) {
  if (op->hasTrait<OpTrait::IsTerminator>()) return op->setOperands(flatten(at, op->getOperands()));

  OperationState state(op->getLoc(), op->getName(), flatten(at, op->getOperands()),
                       flat_types(op->getResults()), op->getAttrs());
  for (size_t i = 0; i < op->getNumRegions(); ++i) state.addRegion();
  Operation* flat = at.create(state);
  for (auto [from, to] : llvm::zip(op->getRegions(), flat->getRegions())) {
    if (from.empty()) continue;
    Block& body = to.emplaceBlock();
    for (Type type : flat_types(from.getArguments())) body.addArgument(type, op->getLoc());
    at.setInsertionPointToStart(&body);
    bind(at, from.getArguments(), body.getArguments());
    body.getOperations().splice(body.end(), from.front().getOperations());
    at.lower_block(body);
  }
  at.where = op->getLoc();
  at.setInsertionPoint(op);
  bind(at, op->getResults(), flat->getResults());
  at.finished.push_back(op);
}

}  // namespace kiln::ir
