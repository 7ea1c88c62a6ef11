// A GPU takes hundreds of cycles to divide by a number that is not a constant, which holds up the
// start of every tile. If the host knows the divisor, it passes the reciprocal instead.
//
//   kiln.launch { divsi %i, %n }     =>     %r = divsi 0xffffffff, |%n|
//                                           kiln.launch { mului_extended %i, %r; a correction }

#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

struct Divisor {
  Value magnitude, reciprocal;  ///< Both unsigned.
};

Divisor prepare(Value divisor, bool is_signed, LaunchOp launch) {
  IrBuilder host(launch);
  const Value wide = host.wide(host.emit<WrapOp>(divisor)),
              all_ones = host.constant(wide.getType(), 0xffffffff);
  const Value magnitude = is_signed ? host.make<arith::MaxSIOp>(wide, host.sub(host.i32(0), wide))
                                    : host.make<arith::AndIOp>(wide, all_ones);
  return {host.emit<arith::TruncIOp>(divisor.getType(), magnitude),
          host.resize(host.make<arith::DivSIOp>(all_ones, magnitude), divisor.getType())};
}

bool is_signed(Operation* op) { return isa<arith::DivSIOp, arith::RemSIOp>(op); }

/// The first estimate of the quotient is right or one too small.
Value divided(Operation* op, const Divisor& divisor) {
  IrBuilder at(op);
  const Value dividend = op->getOperand(0), zero = at.i32(0);
  const auto with_sign_of = [&](Value sign, Value x) {
    if (!is_signed(op)) return x;
    const Value negative = at.compare(arith::CmpIPredicate::slt, sign, zero);
    return at.select(negative, at.sub(zero, x), x);
  };
  const Value magnitude = with_sign_of(dividend, dividend);
  const Value estimate = at.emit<arith::MulUIExtendedOp>(magnitude, divisor.reciprocal).getHigh();
  const Value rest = at.sub(magnitude, at.make<arith::MulIOp>(estimate, divisor.magnitude));
  const Value over = at.compare(arith::CmpIPredicate::uge, rest, divisor.magnitude);
  if (isa<arith::RemSIOp, arith::RemUIOp>(op))
    return with_sign_of(dividend, at.select(over, at.sub(rest, divisor.magnitude), rest));
  return with_sign_of(at.make<arith::XOrIOp>(dividend, op->getOperand(1)),
                      at.add(estimate, at.make<arith::ExtUIOp>(zero.getType(), over)));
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
