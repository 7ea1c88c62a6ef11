// Work that a warp skips when none of its threads needs it.

#include "compiler/lowering/lowering.h"

namespace kiln::ir {

namespace {

Value any_in_warp(Lowering& at, ArrayRef<Value> flags) {
  Value any = at.flag(false);
  for (const Value flag : flags) any = at.make<arith::OrIOp>(any, flag);
  return at.ptx("vote.sync.any.pred $0, $1, -1;", at.getI1Type(), any).front();
}

/// Which rows of a tile each warp has; none if warps share rows.
std::optional<Point> rows_of_warps(Value tile) {
  const Distribution threads(tile.getType());
  Point digits;
  for (const PlacedDigit& digit : threads.digits()) {
    if (digit.within_warp()) continue;
    if (digit.axis != 0) return std::nullopt;
    digits.append({digit.place, digit.extent, digit.step});
  }
  return digits;
}

}  // namespace

void lower(Lowering& at, AnyNearbyOp op) {
  const std::optional<Point> rows = rows_of_warps(op.getFlags());
  const auto stays_in_warp = [&](Operation* inner) {
    return (isa<TmemLoadOp, TmemStoreOp, scf::IfOp>(inner) || isMemoryEffectFree(inner)) &&
           llvm::all_of(
               llvm::concat<Value>(inner->getOperands(), inner->getResults()),
               [&](Value value) { return !is_tile(value) || rows_of_warps(value) == rows; });
  };
  const bool by_warps =
      rows && llvm::all_of(op->getUsers(), [&](Operation* branch) {
        return isa<scf::IfOp>(branch) && llvm::all_of(collect<Operation*>(branch), stays_in_warp);
      });
  at.set(op, {by_warps ? any_in_warp(at, at.registers_of(op.getFlags())) : at.flag(true)});
}

void lower_mostly_one(Lowering& at, arith::MulFOp op) {
  const Registers values = at.registers_of(op.getLhs()), factors = at.registers_of(op.getRhs());
  const Value one = at.emit<arith::ConstantOp>(at.getFloatAttr(factors.front().getType(), 1));
  Registers differ;
  for (const Value factor : llvm::SetVector<Value>(factors.begin(), factors.end()))
    differ.push_back(at.make<arith::CmpFOp>(arith::CmpFPredicate::UNE, factor, one));
  at.set(op, at.when(any_in_warp(at, differ), values, [&] {
    Registers scaled;
    for (auto [value, factor] : llvm::zip_equal(values, factors))
      scaled.push_back(at.make<arith::MulFOp>(value, factor));
    return scaled;
  }));
}

}  // namespace kiln::ir
