// A GPU takes hundreds of cycles to divide by a number that is not a constant, which holds up the
// start of every tile. If the host knows the divisor, it passes the reciprocal instead.
//
//   kiln.launch { divsi %i, %n }     =>     %r = divsi 0xffffffff, |%n|
//                                           kiln.launch { mului_extended %i, %r; a correction }

#include "compiler/ir/facts.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

struct Divisor {
  Value magnitude, reciprocal;  ///< Both unsigned.
};

Divisor prepare(Value divisor, bool is_signed, LaunchOp launch) {
  ImplicitLocOpBuilder host(launch.getLoc(), launch);
  const auto number = [&](int64_t n) { return arith::ConstantIntOp::create(host, n, 64); };
  const Value wide = arith::ExtSIOp::create(host, host.getI64Type(),
                                            WrapOp::create(host, divisor.getType(), divisor));
  const Value magnitude =
      is_signed
          ? Value(arith::MaxSIOp::create(host, wide, arith::SubIOp::create(host, number(0), wide)))
          : arith::AndIOp::create(host, wide, number(0xffffffff));
  const Value reciprocal = arith::DivSIOp::create(host, number(0xffffffff), magnitude);
  return {arith::TruncIOp::create(host, divisor.getType(), magnitude),
          arith::TruncIOp::create(host, divisor.getType(), reciprocal)};
}

bool is_signed(Operation* op) { return isa<arith::DivSIOp, arith::RemSIOp>(op); }

/// The first estimate of the quotient is right or one too small.
Value divided(Operation* op, const Divisor& divisor) {
  ImplicitLocOpBuilder at(op->getLoc(), op);
  const Type type = at.getI32Type();
  const Value dividend = op->getOperand(0), zero = arith::ConstantIntOp::create(at, 0, 32);
  const auto with_sign_of = [&](Value sign, Value x) -> Value {
    if (!is_signed(op)) return x;
    const Value negative = arith::CmpIOp::create(at, arith::CmpIPredicate::slt, sign, zero);
    return arith::SelectOp::create(at, negative, arith::SubIOp::create(at, zero, x), x);
  };
  const Value magnitude = with_sign_of(dividend, dividend);
  const Value estimate =
      arith::MulUIExtendedOp::create(at, magnitude, divisor.reciprocal).getHigh();
  const Value rest =
      arith::SubIOp::create(at, magnitude, arith::MulIOp::create(at, estimate, divisor.magnitude));
  const Value over = arith::CmpIOp::create(at, arith::CmpIPredicate::uge, rest, divisor.magnitude);
  if (isa<arith::RemSIOp, arith::RemUIOp>(op))
    return with_sign_of(dividend,
                        arith::SelectOp::create(
                            at, over, arith::SubIOp::create(at, rest, divisor.magnitude), rest));
  return with_sign_of(arith::XOrIOp::create(at, dividend, op->getOperand(1)),
                      arith::AddIOp::create(at, estimate, arith::ExtUIOp::create(at, type, over)));
}

}  // namespace

void prepare_divisors(LaunchOp launch) {
  DenseMap<std::pair<Value, int>, Divisor> prepared;
  for (Operation* op : collect<Operation*>(launch)) {
    if (!is_signed(op) && !isa<arith::DivUIOp, arith::RemUIOp>(op)) continue;
    const Value divisor = op->getOperand(1);
    if (!divisor.getType().isInteger(32) || constant_of(divisor) || !is_host_value(divisor))
      continue;
    Divisor& known = prepared[{divisor, is_signed(op)}];
    if (!known.magnitude) known = prepare(divisor, is_signed(op), launch);
    op->getResult(0).replaceAllUsesWith(divided(op, known));
    op->erase();
  }
}

}  // namespace kiln::ir
