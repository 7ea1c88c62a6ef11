#include "kiln/dsl/trace/host_ranges.h"

#include "kiln/compiler/ir/facts.h"

namespace kiln::detail {

namespace {

namespace arith = mlir::arith;
using Range = HostRanges::Range;

Range all_of(mlir::Type type) {
  const unsigned bits = type.getIntOrFloatBitWidth();
  return bits == 1 ? Range{0, 1} : Range{llvm::minIntN(bits), llvm::maxIntN(bits)};
}

/// For a function that has its extremes at the ends of its operands' ranges.
template <class Function>
Range at_corners(const Range& a, const Range& b, Function function) {
  const auto [low, high] = std::minmax<__int128>(
      {function(__int128{a.low}, __int128{b.low}), function(__int128{a.low}, __int128{b.high}),
       function(__int128{a.high}, __int128{b.low}), function(__int128{a.high}, __int128{b.high})});
  if (low < INT64_MIN || high > INT64_MAX) return {};
  return {static_cast<int64_t>(low), static_cast<int64_t>(high)};
}

}  // namespace

Range HostRanges::of(mlir::Value value, bool on_host) {
  if (!on_host) return all_of(value.getType());
  // A stack of its own, since an unrolled loop can chain a million operations.
  llvm::SmallVector<mlir::Value> wanted{value};
  while (!wanted.empty()) {
    const mlir::Value next = wanted.back();
    const size_t count = wanted.size();
    if (!known_.contains(next))
      for (const mlir::Value operand : next.getDefiningOp()->getOperands())
        if (!known_.contains(operand)) wanted.push_back(operand);
    if (wanted.size() > count) continue;
    if (!known_.contains(next)) known_.try_emplace(next, derive(next.getDefiningOp()));
    wanted.pop_back();
  }
  return known_[value];
}

Range HostRanges::derive(mlir::Operation* op) {
  const mlir::Value result = op->getResult(0);
  const Range whole = all_of(result.getType());
  if (const std::optional<int64_t> number = ir::constant_of(result)) return {*number, *number};
  if (auto argument = llvm::dyn_cast<ir::ArgumentOp>(op)) {
    const int64_t most = result.getType().isInteger(32) ? small_limit : int64_t{1} << 48;
    return argument.getField() == ir::Field::extent   ? Range{0, most}
           : argument.getField() == ir::Field::stride ? Range{-most, most}
                                                      : whole;
  }
  if (llvm::isa<ir::QueryOp>(op)) return {0, 1 << 20};
  auto overflow = llvm::dyn_cast<arith::ArithIntegerOverflowFlagsInterface>(op);
  if ((overflow && !overflow.hasNoSignedWrap()) || result.getType().isInteger(1) ||
      llvm::isa<ir::WrapOp>(op))
    return whole;

  const auto x = llvm::map_to_vector(op->getOperands(), [&](mlir::Value v) { return known_[v]; });
  if (llvm::isa<ir::AssumeOp, arith::ExtSIOp, arith::ExtUIOp>(op)) return x[0];
  if (llvm::isa<arith::AddIOp>(op)) return at_corners(x[0], x[1], std::plus());
  if (llvm::isa<arith::SubIOp>(op)) return at_corners(x[0], x[1], std::minus());
  if (llvm::isa<arith::MulIOp>(op)) return at_corners(x[0], x[1], std::multiplies());
  if (llvm::isa<arith::MinSIOp>(op)) return at_corners(x[0], x[1], std::ranges::min);
  if (llvm::isa<arith::MaxSIOp>(op)) return at_corners(x[0], x[1], std::ranges::max);
  if (llvm::isa<arith::SelectOp>(op))
    return {std::min(x[1].low, x[2].low), std::max(x[1].high, x[2].high)};
  if (llvm::isa<arith::DivSIOp>(op))
    return x[1].low > 0 ? at_corners(x[0], x[1], std::divides())
                        : at_corners(x[0], {x[1].low < 0 ? -1 : 0, 1}, std::multiplies());
  if (llvm::isa<arith::RemSIOp, arith::ShRSIOp>(op))
    return at_corners(x[0], {0, 1}, std::multiplies());
  if (llvm::isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op) && x[0].fits_32_bits() &&
      x[1].fits_32_bits())
    return {INT32_MIN, INT32_MAX};
  return {};
}

}  // namespace kiln::detail
