#include "compiler/lowering/emitter.h"

#include "mlir/Dialect/LLVMIR/FunctionCallUtils.h"

namespace kiln::ir {

namespace {

/// If two bytes were unpacked from one half of a register of `bits`: that register, and which half.
std::pair<Value, int64_t> common_half(Value low, Value high, unsigned bits) {
  auto a = low.getDefiningOp<LLVM::ExtractElementOp>(),
       b = high.getDefiningOp<LLVM::ExtractElementOp>();
  if (!a || !b || a.getVector() != b.getVector() || !low.getType().isInteger(8)) return {};
  const int64_t place = constant_of(a.getPosition()).value_or(1);
  auto word = a.getVector().getDefiningOp<LLVM::BitcastOp>();
  if (place % 2 != 0 || constant_of(b.getPosition()) != place + 1 || !word ||
      !word.getArg().getType().isInteger(bits))
    return {};
  return {word.getArg(), place / 2};
}

char constraint_for(Type type) {
  if (type.isInteger(1)) return 'b';
  if (type.isF32()) return 'f';
  if (type.isF64()) return 'd';
  return bytes_of(type) <= 2 ? 'h' : bytes_of(type) == 4 ? 'r' : 'l';
}

}  // namespace

Value Emitter::bitcast(Value value, Type type) {
  return value.getType() == type ? value : make<LLVM::BitcastOp>(type, value);
}

Registers Emitter::ptx(const std::string& text, TypeRange results, ValueRange operands,
                       const PtxOptions& options) {
  auto in_register = [&](Type type) { return constraint_for(type) == 'h' ? getI16Type() : type; };
  SmallVector<std::string> constraints;
  SmallVector<Type> result_types;
  SmallVector<Value> inputs;
  auto pass = [&](Value value, std::string constraint) {
    const Type type = in_register(value.getType());
    inputs.push_back(value.getType().isInteger(8) ? make<arith::ExtUIOp>(type, value)
                                                  : bitcast(value, type));
    constraints.push_back(std::move(constraint));
  };
  for (Type type : results) {
    result_types.push_back(in_register(type));
    constraints.push_back({'=', constraint_for(type)});
  }
  for (Value operand : operands) pass(operand, {constraint_for(operand.getType())});
  std::string guarded = text;
  if (options.predicate && constant_of(options.predicate) != 1) {
    guarded = fmt::format("@${} {}", constraints.size(), text);
    pass(options.predicate, "b");
  }
  for (auto [index, value] : llvm::enumerate(options.tied)) pass(value, std::to_string(index));
  if (!options.pure) constraints.emplace_back("~{memory}");

  const Type packed = results.empty() ? Type()
                      : results.size() == 1
                          ? result_types.front()
                          : LLVM::LLVMStructType::getLiteral(context, result_types);
  auto call =
      emit<LLVM::InlineAsmOp>(packed, inputs, guarded, llvm::join(constraints, ","), !options.pure,
                              false, LLVM::tailcallkind::TailCallKind::None, nullptr, nullptr);
  Registers values;
  for (auto [index, type] : llvm::enumerate(results)) {
    Value value = call.getRes();
    if (results.size() > 1) value = emit<LLVM::ExtractValueOp>(value, index);
    values.push_back(type.isInteger(8) ? make<arith::TruncIOp>(type, value) : bitcast(value, type));
  }
  return values;
}

Value Emitter::call(StringRef name, Type result, ValueRange operands) {
  auto module = getBlock()->getParentOp()->getParentOfType<ModuleOp>();
  const auto function =
      *LLVM::lookupOrCreateFn(*this, module, name, llvm::to_vector(operands.getTypes()), result);
  return emit<LLVM::CallOp>(function, operands).getResult();
}

Value Emitter::shuffle(StringRef mode, Value value, Value lane) {
  const Type type = value.getType(), bits = getIntegerType(type.getIntOrFloatBitWidth());
  const auto move = [&](Value word) { return shuffle_word(mode, word, lane); };
  if (bytes_of(type) == 4) return move(value);
  if (bytes_of(type) < 4)
    return bitcast(resize(move(resize(bitcast(value, bits), getI32Type())), bits), type);
  const Value whole = bitcast(value, bits), half = constant(bits, 32);
  const Value low = move(resize(whole, getI32Type()));
  const Value high = move(resize(make<arith::ShRUIOp>(whole, half), getI32Type()));
  return bitcast(
      make<arith::OrIOp>(make<arith::ExtUIOp>(bits, low), make<arith::ShLIOp>(wide(high), half)),
      type);
}

Registers Emitter::pack(ValueRange elements) {
  const Type element = elements.front().getType();
  const int64_t per_word = std::min<int64_t>(4 / bytes_of(element), std::ssize(elements));
  if (per_word <= 1) return elements;
  const Type word = getIntegerType(8 * per_word * bytes_of(element));
  // LLVM would take the bytes apart and put them together again.
  if (const auto [whole, half] = common_half(elements[0], elements[1], 32);
      whole && elements.size() == 2)
    return {unpack(whole, word, 2)[half]};
  Registers words;
  for (; !elements.empty(); elements = elements.drop_front(per_word)) {
    // ptxas folds this move into the conversion that made the second pair.
    const Value low = per_word == 4 ? common_half(elements[0], elements[1], 16).first : Value();
    if (const Value high = low ? common_half(elements[2], elements[3], 16).first : Value()) {
      words.push_back(ptx("mov.b32 $0, {$1, $2};", word, {low, high}, {.pure = true}).front());
      continue;
    }
    Value vector = emit<LLVM::PoisonOp>(VectorType::get(per_word, element));
    for (int64_t i = 0; i < per_word; ++i)
      vector = emit<LLVM::InsertElementOp>(vector, elements[i], i32(i));
    words.push_back(bitcast(vector, word));
  }
  return words;
}

Registers Emitter::unpack(ValueRange words, Type element, int64_t count) {
  const int64_t per_word = count / std::ssize(words);
  Registers elements;
  for (Value word : words) {
    if (per_word == 1) {
      elements.push_back(bitcast(word, element));
      continue;
    }
    const Value vector = emit<LLVM::BitcastOp>(VectorType::get(per_word, element), word);
    for (int64_t i = 0; i < per_word; ++i)
      elements.push_back(emit<LLVM::ExtractElementOp>(vector, i32(i)));
  }
  return elements;
}

std::string operand_list(size_t first, size_t count) {
  std::string list = "{";
  for (size_t i = 0; i < count; ++i) list += fmt::format("{}${}", i ? ", " : "", first + i);
  return list + "}";
}

}  // namespace kiln::ir
