#pragma once

#include "compiler/ir/facts.h"

namespace kiln::ir {

using Registers = SmallVector<Value, 8>;

/// Builds operations for the author's line `where`. Its arithmetic folds, so callers need no
/// special cases.
class IrBuilder : public OpBuilder {
 public:
  explicit IrBuilder(Operation* before) : OpBuilder(before), where(before->getLoc()) {}
  IrBuilder(const OpBuilder& place, Location line) : OpBuilder(place), where(line) {}
  static IrBuilder after(Operation* op) {
    return {OpBuilder(op->getBlock(), ++op->getIterator()), op->getLoc()};
  }

  template <class Op, class... Arguments>
  Op emit(Arguments&&... arguments) {
    return Op::create(*this, where, std::forward<Arguments>(arguments)...);
  }
  template <class Op, class... Arguments>
  Value make(Arguments&&... arguments) {
    return createOrFold<Op>(where, std::forward<Arguments>(arguments)...);
  }

  Value constant(Type type, int64_t value);
  Value i32(int64_t value) { return constant(getI32Type(), value); }
  Value flag(bool value) { return constant(getI1Type(), value ? 1 : 0); }
  Value zero(Type type) { return emit<arith::ConstantOp>(getZeroAttr(type)); }
  /// Sign-extends or truncates.
  Value resize(Value integer, Type type);
  Value wide(Value integer) { return resize(integer, getI64Type()); }

  /// In the wider of the two types.
  Value add(Value a, Value b);
  Value sub(Value a, Value b);
  Value compare(arith::CmpIPredicate predicate, Value a, Value b);
  Value add(Value a, int64_t b) { return add(a, constant(a.getType(), b)); }
  Value mul(Value a, int64_t b) { return make<arith::MulIOp>(a, constant(a.getType(), b)); }
  /// These four take their operands as unsigned.
  Value div(Value a, int64_t b) { return make<arith::DivUIOp>(a, constant(a.getType(), b)); }
  Value rem(Value a, int64_t b) { return make<arith::RemUIOp>(a, constant(a.getType(), b)); }
  Value below(Value a, Value b) { return compare(arith::CmpIPredicate::ult, a, b); }
  Value below(Value a, int64_t b) { return below(a, constant(a.getType(), b)); }
  Value equal(Value a, int64_t b) {
    return compare(arith::CmpIPredicate::eq, a, constant(a.getType(), b));
  }
  Value bit_and(Value a, int64_t b) { return make<arith::AndIOp>(a, constant(a.getType(), b)); }

  /// A null condition stands for true.
  Value both(Value a, Value b);
  Value negate(Value condition);
  Value select(Value condition, Value a, Value b);
  void when(Value condition, function_ref<void()> body);
  /// What `body` gives if `condition` holds, and else `otherwise`.
  Registers when(Value condition, ValueRange otherwise, function_ref<Registers()> body);

  Location where;
};

/// Replaces a branch by its first side.
void take_always(scf::IfOp branch);
/// Moves a loop under the condition that it has an iteration.
void skip_if_empty(scf::ForOp loop);

}  // namespace kiln::ir
