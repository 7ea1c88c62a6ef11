#include <bit>

#include "compiler/ir/math.h"
#include "compiler/lowering/lowering.h"

namespace kiln::ir {

namespace {

/// The word that `element` was unpacked from, or null, and its place there.
std::pair<Value, int64_t> part_of_word(Value element) {
  auto part = element.getDefiningOp<LLVM::ExtractElementOp>();
  auto all = part ? part.getVector().getDefiningOp<LLVM::BitcastOp>() : nullptr;
  if (!all) return {};
  return {all.getArg(), *constant_of(part.getPosition())};
}

/// One instruction for either half of a word, where going through a 16-bit register takes two.
Value widen_bf16(Lowering& at, Value element) {
  const auto [word, place] = part_of_word(element);
  if (!word) return at.make<arith::ExtFOp>(at.getF32Type(), element);
  return at.bitcast(
      place == 0 ? at.make<arith::ShLIOp>(word, at.i32(16)) : at.bit_and(word, 0xffff0000),
      at.getF32Type());
}

/// ptxas converts integers of 8 or 16 bits on the special function unit, at an eighth of the speed
/// of other arithmetic. So these are put in the low bits of a float, which is then subtracted.
Value integer_to_f32(Lowering& at, Value integer) {
  Operation* widening = integer.getDefiningOp();
  if (!isa_and_nonnull<arith::ExtSIOp, arith::ExtUIOp>(widening) ||
      widening->getOperand(0).getType().isInteger(1))
    return at.make<arith::SIToFPOp>(at.getF32Type(), integer);
  const auto less = [&](Value bits, float base) {
    return at.make<arith::SubFOp>(at.bitcast(bits, at.getF32Type()),
                                  at.emit<arith::ConstantOp>(at.getF32FloatAttr(base)));
  };
  constexpr float base = 0x1.8p23F;
  const Value base_bits = at.i32(std::bit_cast<int32_t>(base));
  const auto [word, place] = part_of_word(widening->getOperand(0));
  if (!word || !widening->getOperand(0).getType().isInteger(8))
    return less(at.add(integer, base_bits), base);
  // One instruction moves a byte there, and one makes all of a word's bytes unsigned.
  const bool is_signed = isa<arith::ExtSIOp>(widening);
  const Value bytes = at.make<arith::XOrIOp>(
      word.getType().isInteger(32) ? word : at.make<arith::ExtUIOp>(at.getI32Type(), word),
      at.i32(is_signed ? 0x80808080 : 0));
  const Value bits = at.ptx("prmt.b32 $0, $1, $2, $3;", at.getI32Type(),
                            {base_bits, bytes, at.i32(0x3214 + place)}, {.pure = true})[0];
  return less(bits, is_signed ? base + 128 : base);
}

/// A thread's indices differ by constants. With those added last, LLVM finds one value to hoist out
/// of a loop and keep in a register, not one for each element.
Value add_constant_last(Lowering& at, Value a, Value b) {
  for (auto [index, other] : {std::pair(a, b), std::pair(b, a)})
    if (auto sum = index.getDefiningOp<arith::AddIOp>(); sum && constant_of(sum.getRhs()))
      return at.add(at.add(sum.getLhs(), other), sum.getRhs());
  return at.add(a, b);
}

/// The distance between two registers that are neighbours in the tile, and so likely to share a
/// word.
size_t pair_stride(const Distribution& tile) {
  for (const int axis : llvm::reverse(llvm::seq(tile.rank())))
    if (tile.run(axis, 2) == 2) return tile.register_stride(axis);
  return 1;
}

/// Applies `apply` to each register, or to each two; the last of an odd count pairs with itself.
void for_each_group(Lowering& at, Operation* op, size_t width,
                    function_ref<Registers(ArrayRef<Value>)> apply) {
  const auto operands =
      llvm::map_to_vector(op->getOperands(), [&](Value v) { return at.registers_of(v); });
  const Distribution& tile = at.distribution_of(op->getResult(0));
  const size_t count = tile.register_count(), stride = width > 1 ? pair_stride(tile) : 1;
  SmallVector<Registers> results(op->getNumResults(), Registers(count));
  Registers inputs, previous_inputs, outputs;
  for (size_t first = 0; first < count; ++first) {
    if (first / stride % width != 0) continue;
    inputs.clear();
    for (const Registers& operand : operands)
      for (size_t i = 0; i < width; ++i)
        inputs.push_back(operand[std::min(first + i * stride, operand.size() - 1)]);
    // Broadcast operands repeat.
    if (first == 0 || inputs != previous_inputs) outputs = apply(inputs);
    previous_inputs = inputs;
    for (auto [index, result] : llvm::enumerate(results))
      for (size_t i = 0; i < width && first + i * stride < count; ++i)
        result[first + i * stride] = outputs[index * width + i];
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
  if (auto division = dyn_cast<arith::DivFOp>(op); division && lower_quotients(at, division))
    return;
  const Type from = getElementTypeOrSelf(op->getOperand(0)),
             to = getElementTypeOrSelf(op->getResult(0));
  if (isa<arith::ExtFOp>(op) && from.isBF16() && to.isF32())
    return for_each_group(at, op, 1,
                          [&](ArrayRef<Value> x) { return Registers{widen_bf16(at, x[0])}; });
  if (isa<arith::SIToFPOp>(op) && from.isInteger(32) && to.isF32())
    return for_each_group(at, op, 1,
                          [&](ArrayRef<Value> x) { return Registers{integer_to_f32(at, x[0])}; });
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
