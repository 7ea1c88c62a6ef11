#pragma once

#include "compiler/ir/builder.h"

namespace kiln::ir {

/// A signed integer or a flag, with the tracer's operators. An operation is built by its operands'
/// builder: that in a launch if there is one, and else the host's.
class Index {
 public:
  Index(int64_t literal = 0) : literal_(literal) {}
  Index(IrBuilder& at, Value value) : at_(&at), value_(value) {}

  /// Not of a literal.
  operator Value() const { return value_; }

  friend Index operator+(const Index& a, const Index& b) { return apply<arith::AddIOp>(a, b); }
  friend Index operator-(const Index& a, const Index& b) { return apply<arith::SubIOp>(a, b); }
  friend Index operator*(const Index& a, const Index& b) { return apply<arith::MulIOp>(a, b); }
  friend Index operator/(const Index& a, const Index& b) { return apply<arith::DivSIOp>(a, b); }
  friend Index operator%(const Index& a, const Index& b) { return apply<arith::RemSIOp>(a, b); }
  friend Index operator&(const Index& a, const Index& b) { return apply<arith::AndIOp>(a, b); }
  friend Index minimum(const Index& a, const Index& b) { return apply<arith::MinSIOp>(a, b); }
  friend Index maximum(const Index& a, const Index& b) { return apply<arith::MaxSIOp>(a, b); }
  /// For an `a` that is not negative.
  friend Index cdiv(const Index& a, const Index& b) { return a / b + (a % b > 0); }

  friend Index operator==(const Index& a, const Index& b) { return compare(Predicate::eq, a, b); }
  friend Index operator<(const Index& a, const Index& b) { return compare(Predicate::slt, a, b); }
  friend Index operator<=(const Index& a, const Index& b) { return compare(Predicate::sle, a, b); }
  friend Index operator>(const Index& a, const Index& b) { return compare(Predicate::sgt, a, b); }
  friend Index operator>=(const Index& a, const Index& b) { return compare(Predicate::sge, a, b); }
  friend Index where(const Index& condition, const Index& a, const Index& b) {
    return apply<arith::SelectOp>(a, b, builder_for(condition, a, b), condition.value_);
  }

  /// The same, for the analyses to know that it is not negative.
  Index assumed_non_negative() const { return {*at_, at_->emit<AssumeOp>(value_, 1, true)}; }

 private:
  using Predicate = arith::CmpIPredicate;

  template <class... Operands>
  static IrBuilder& builder_for(const Operands&... operands) {
    IrBuilder* best = nullptr;
    for (IrBuilder* at : {operands.at_...})
      if (at && (!best || isa<ProgramOp>(best->getInsertionBlock()->getParentOp()))) best = at;
    return *best;
  }

  /// In the wider of the two types. Beside a number, a flag is 0 or 1.
  template <class Op, class... Leading>
  static Index apply(const Index& a, const Index& b, IrBuilder& at, Leading... leading) {
    const Type type = at.getIntegerType(std::max({a.bits(), b.bits(), 32U}));
    const Value left = a.as(at, type), right = b.as(at, type);
    return {at, at.make<Op>(leading..., left, right)};
  }
  template <class Op>
  static Index apply(const Index& a, const Index& b) {
    return apply<Op>(a, b, builder_for(a, b));
  }
  static Index compare(Predicate predicate, const Index& a, const Index& b) {
    return apply<arith::CmpIOp>(a, b, builder_for(a, b), predicate);
  }

  unsigned bits() const { return value_ ? value_.getType().getIntOrFloatBitWidth() : 0; }
  Value as(IrBuilder& at, Type type) const {
    if (!value_) return at.constant(type, literal_);
    return bits() == 1 ? at.make<arith::ExtUIOp>(type, value_) : at.resize(value_, type);
  }

  IrBuilder* at_ = nullptr;
  Value value_;
  int64_t literal_ = 0;
};

}  // namespace kiln::ir
