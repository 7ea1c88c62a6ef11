#include "compiler/ir/math.h"
#include "compiler/lowering/lowering.h"

namespace kiln::ir {

namespace {

/// One instruction for either half of a word, where going through a 16-bit register takes two.
Value widen_bf16(Lowering& at, Value element) {
  auto half = element.getDefiningOp<LLVM::ExtractElementOp>();
  auto pair = half ? half.getVector().getDefiningOp<LLVM::BitcastOp>() : nullptr;
  if (!pair) return at.make<arith::ExtFOp>(at.getF32Type(), element);
  const Value word = pair.getArg();
  return at.bitcast(constant_of(half.getPosition()) == 0 ? at.make<arith::ShLIOp>(word, at.i32(16))
                                                         : at.bit_and(word, 0xffff0000),
                    at.getF32Type());
}

/// A thread's indices differ by constants. With those added last, LLVM finds one value to hoist out
/// of a loop and keep in a register, not one for each element.
Value add_constant_last(Lowering& at, Value a, Value b) {
  for (auto [index, other] : {std::pair(a, b), std::pair(b, a)})
    if (auto sum = index.getDefiningOp<arith::AddIOp>(); sum && constant_of(sum.getRhs()))
      return at.add(at.add(sum.getLhs(), other), sum.getRhs());
  return at.add(a, b);
}

/// Applies `apply` to each register, or to each two; the last of an odd count pairs with itself.
void for_each_group(Lowering& at, Operation* op, size_t width,
                    function_ref<Registers(ArrayRef<Value>)> apply) {
  const auto operands =
      llvm::map_to_vector(op->getOperands(), [&](Value v) { return at.registers_of(v); });
  const size_t count = at.distribution_of(op->getResult(0)).register_count();
  SmallVector<Registers> results(op->getNumResults());
  Registers inputs, previous_inputs, outputs;
  for (size_t first = 0; first < count; first += width) {
    inputs.clear();
    for (const Registers& operand : operands)
      for (size_t i = first; i < first + width; ++i)
        inputs.push_back(operand[std::min(i, operand.size() - 1)]);
    // Broadcast operands repeat.
    if (first == 0 || inputs != previous_inputs) outputs = apply(inputs);
    previous_inputs = inputs;
    for (auto [index, result] : llvm::enumerate(results))
      result.append(&outputs[index * width],
                    &outputs[index * width] + std::min(width, count - first));
  }
  for (auto [result, registers] : llvm::zip(op->getResults(), results)) at.set(result, registers);
}

void lower_map(Lowering& at, MapOp op) {
  const auto types =
      llvm::map_to_vector(op.getResults(), [](Value x) { return getElementTypeOrSelf(x); });
  for_each_group(at, op, op.getPaired() ? 2 : 1, [&](ArrayRef<Value> inputs) -> Registers {
    if (op.getText().starts_with("__nv_")) return {at.call(op.getText(), types.front(), inputs)};
    if (!op.getPaired()) return at.ptx(op.getText().str(), types, inputs, {.pure = true});
    const Type word = at.getIntegerType(2 * types.front().getIntOrFloatBitWidth());
    return at.unpack(at.ptx(op.getText().str(), word, at.pack(inputs), {.pure = true}),
                     types.front(), 2);
  });
}

}  // namespace

void lower_elementwise(Lowering& at, Operation* op) {
  if (op->hasAttr(mostly_one_attribute)) return lower_mostly_one(at, cast<arith::MulFOp>(op));
  if (auto map = dyn_cast<MapOp>(op)) return lower_map(at, map);
  const Type from = getElementTypeOrSelf(op->getOperand(0)),
             to = getElementTypeOrSelf(op->getResult(0));
  if (isa<arith::ExtFOp>(op) && from.isBF16() && to.isF32())
    return for_each_group(at, op, 1,
                          [&](ArrayRef<Value> x) { return Registers{widen_bf16(at, x[0])}; });
  if (isa<arith::TruncFOp>(op) && from.isF32()) {
    return for_each_group(at, op, 2, [&](ArrayRef<Value> x) {
      const std::string text =
          fmt::format("cvt.rn.{}x2.f32 $0, $2, $1;", to.isBF16() ? "bf16" : "f16");
      return at.unpack(at.ptx(text, at.getI32Type(), x, {.pure = true}), to, 2);
    });
  }
  if (isa<arith::AddIOp>(op))
    return for_each_group(
        at, op, 1, [&](ArrayRef<Value> x) { return Registers{add_constant_last(at, x[0], x[1])}; });
  const SmallVector<Type> types(op->getNumResults(), to);
  for_each_group(at, op, 1, [&](ArrayRef<Value> inputs) {
    Operation* scalar = Operation::create(op->getLoc(), op->getName(), types, inputs,
                                          NamedAttrList(), op->getPropertiesStorage(), {}, 0);
    return Registers(at.insert(scalar)->getResults());
  });
}

void lower(Lowering& at, PtxOp op) {
  const Registers results = at.ptx(op.getText().str(), op.getResultTypes(), op.getInputs());
  op->replaceAllUsesWith(results);
}

}  // namespace kiln::ir
