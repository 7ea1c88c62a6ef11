#include "compiler/analysis/integers.h"

#include "compiler/analysis/data_flow.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::ir {

namespace {

using Facts = IntegerFacts;
using Wide = __int128;

constexpr int search_depth = 16;
constexpr int64_t greatest_multiple = 1 << 20;

int64_t power_of_two_in(int64_t n) {
  return n % greatest_multiple == 0 ? greatest_multiple : n & -n;
}

Facts exactly(int64_t n) { return {power_of_two_in(n), n, n}; }

/// For a function that has its extremes at the ends of its operands' ranges.
template <class Function>
Facts at_corners(int64_t multiple, const Facts& a, const Facts& b, Function f) {
  const auto [low, high] =
      std::minmax<Wide>({f(Wide{a.low}, Wide{b.low}), f(Wide{a.low}, Wide{b.high}),
                         f(Wide{a.high}, Wide{b.low}), f(Wide{a.high}, Wide{b.high})});
  if (low < INT64_MIN || high > INT64_MAX) return {multiple};
  return {multiple, static_cast<int64_t>(low), static_cast<int64_t>(high)};
}

Facts either(const Facts& a, const Facts& b) {
  return {std::min(a.multiple, b.multiple), std::min(a.low, b.low), std::max(a.high, b.high)};
}

Facts product_of(const Facts& a, const Facts& b) {
  return at_corners(power_of_two_in(a.multiple * b.multiple), a, b, std::multiplies());
}

Facts quotient_of(const Facts& a, const Facts& b) {
  const bool exact = b.low == b.high && b.low > 0 && a.multiple % b.low == 0;
  const int64_t multiple = exact ? a.multiple / b.low : 1;
  return b.low > 0 ? at_corners(multiple, a, b, std::divides())
                   : at_corners(multiple, a, {1, b.low < 0 ? -1 : 0, 1}, std::multiplies());
}

/// 2 to the power of a shift's count. Past the type's width, a shift gives what 0 would.
Facts scale_of(const Facts& count) {
  if (count.low < 0 || count.high > 30) return {1, 0};
  return {power_of_two_in(int64_t{1} << count.low), int64_t{1} << count.low,
          int64_t{1} << count.high};
}

Facts of_argument(ArgumentOp op) {
  const int64_t multiple = power_of_two_in(static_cast<int64_t>(op.getMultiple()));
  const int64_t most = op.getType().isInteger(32) ? small_limit : int64_t{1} << 48;
  return op.getField() == Field::extent   ? Facts{multiple, 0, most}
         : op.getField() == Field::stride ? Facts{multiple, -most, most}
                                          : Facts{multiple}.in(op.getType());
}

Facts of_id(IdOp op) {
  const int axis = grid_axis_of(op);
  if (axis < 0) return {1, 0, 1023};
  const int64_t blocks = host_facts_of(op->getParentOfType<LaunchOp>().getGrid()[axis]).high;
  return {1, 0, std::clamp<int64_t>(blocks, 1, INT32_MAX) - 1};
}

Facts of_counter(Value counter, const Facts& begin, const Facts& end, const Facts& step) {
  const Type type = counter.getType();
  const int64_t first = begin.in(type).low;
  return {std::min(begin.multiple, step.multiple), first,
          std::max(first + 1, end.in(type).high) - 1};
}

/// Of the operation's result, were there no overflow.
Facts transfer(Operation* op, const Facts& a, const Facts& b, const Facts& c) {
  const int64_t common = std::min(a.multiple, b.multiple);
  // An unsigned operation does what its signed twin does, unless an operand has its top bit set.
  const auto unsigned_twin = [&](const Facts& x) {
    return a.low >= 0 && b.low >= 0 ? x : Facts{x.multiple};
  };
  const auto remainder = [&] {
    return Facts{common, std::min<int64_t>(a.low, 0),
                 std::max<int64_t>(0, b.low > 0 ? std::min(a.high, b.high - 1) : a.high)};
  };
  const auto shifted_right = [&] {
    const Facts x = quotient_of(a, scale_of(b));
    return Facts{x.multiple, x.low - (a.low < 0 && x.low > INT64_MIN ? 1 : 0),
                 x.high};  // It rounds down.
  };
  return llvm::TypeSwitch<Operation*, Facts>(op)
      .Case([](ArgumentOp argument) { return of_argument(argument); })
      .Case([](IdOp id) { return of_id(id); })
      .Case([](QueryOp) { return Facts{1, 0, 1 << 20}; })
      .Case([](WorkspaceOp) { return Facts{16}; })
      .Case([&](AssumeOp assume) {
        return Facts{
            std::max(a.multiple, power_of_two_in(static_cast<int64_t>(assume.getMultiple()))),
            assume.getNonnegative() ? std::max<int64_t>(a.low, 0) : a.low, a.high};
      })
      .Case<WrapOp, arith::ExtSIOp, arith::TruncIOp>([&](auto) { return a; })
      .Case([&](arith::ExtUIOp) { return a.low >= 0 ? a : Facts{a.multiple, 0, UINT32_MAX}; })
      .Case([&](arith::AddIOp) { return at_corners(common, a, b, std::plus()); })
      .Case([&](arith::SubIOp) { return at_corners(common, a, b, std::minus()); })
      .Case([&](arith::MulIOp) { return product_of(a, b); })
      .Case([&](arith::ShLIOp) { return product_of(a, scale_of(b)); })
      .Case([&](arith::DivSIOp) { return quotient_of(a, b); })
      .Case([&](arith::DivUIOp) { return unsigned_twin(quotient_of(a, b)); })
      .Case([&](arith::ShRSIOp) { return shifted_right(); })
      .Case([&](arith::ShRUIOp) { return unsigned_twin(shifted_right()); })
      .Case([&](arith::RemSIOp) { return remainder(); })
      .Case([&](arith::RemUIOp) { return unsigned_twin(remainder()); })
      .Case([&](arith::MinSIOp) { return at_corners(common, a, b, std::ranges::min); })
      .Case([&](arith::MaxSIOp) { return at_corners(common, a, b, std::ranges::max); })
      .Case([&](arith::SelectOp) { return either(b, c); })
      .Case([&](arith::AndIOp) {
        Facts x{std::max(a.multiple, b.multiple)};
        for (const Facts& mask : {a, b})
          if (mask.low >= 0) x = {x.multiple, 0, std::min(x.high, mask.high)};
        return x;
      })
      .Case<arith::OrIOp, arith::XOrIOp, arith::MinUIOp, arith::MaxUIOp>([&](auto) {
        const Type type = op->getResult(0).getType();
        return a.fits(type) && b.fits(type) ? Facts{common}.in(type) : Facts{common};
      })
      .Default([](Operation*) { return Facts{}; });
}

/// Of a value, given those of the values that it is made from.
Facts derive(Value value, function_ref<Facts(Value)> of) {
  // MLIR names the loop for the values that it carries too.
  if (scf::ForOp loop = scf::getForInductionVarOwner(value);
      loop && value == loop.getInductionVar())
    return of_counter(value, of(loop.getLowerBound()), of(loop.getUpperBound()),
                      of(loop.getStep()));
  Operation* op = value.getDefiningOp();
  const Type type = value.getType();
  if (!op || op->getNumResults() != 1 || op->getNumRegions() > 0 || !type.isInteger()) return {};
  if (const std::optional<int64_t> number = constant_of(value)) return exactly(*number);
  if (type.isInteger(1)) return Facts{}.in(type);
  const bool on_host = isa_and_nonnull<ProgramOp>(op->getParentOp());
  std::array<Facts, 3> x;
  if (isa<arith::ArithDialect>(op->getDialect()) || isa<AssumeOp, WrapOp>(op))
    for (auto [index, operand] : llvm::enumerate(op->getOperands()))
      if (operand.getType().isInteger())
        x[index] = on_host ? of(operand) : of(operand).in(operand.getType());
  const Facts exact = transfer(op, x[0], x[1], x[2]);
  auto overflow = dyn_cast<arith::ArithIntegerOverflowFlagsInterface>(op);
  const bool wraps = !on_host || isa<WrapOp>(op) || (overflow && !overflow.hasNoSignedWrap());
  return wraps ? exact.in(type) : exact;
}

Facts search(Value value, int depth, llvm::SmallDenseMap<Value, Facts, 16>& found) {
  if (const auto known = found.find(value); known != found.end()) return known->second;
  if (depth == 0) return {};
  const Facts facts = derive(value, [&](Value input) { return search(input, depth - 1, found); });
  return found[value] = facts;
}

bool divides_within(int64_t divisor, Value value, int depth) {
  if (auto number = constant_of(value)) return *number % divisor == 0;
  if (known_multiple(value) % divisor == 0) return true;
  Operation* op = value.getDefiningOp();
  if (!op || depth == 0 || llvm::isPowerOf2_64(divisor)) return false;
  auto divides = [&](Value operand) { return divides_within(divisor, operand, depth - 1); };
  if (isa<arith::MulIOp>(op)) return llvm::any_of(op->getOperands(), divides);
  return isa<arith::AddIOp, arith::SubIOp, arith::ExtSIOp, AssumeOp>(op) &&
         llvm::all_of(op->getOperands(), divides);
}

}  // namespace

/// A range that grows jumps to 0 or to no bound at all, so that loops need few rounds.
static Facts joined(const Facts& old, const Facts& more) {
  Facts both = either(old, more);
  if (both.low < old.low) both.low = both.low >= 0 ? 0 : INT64_MIN;
  if (both.high > old.high) both.high = INT64_MAX;
  return both;
}

bool IntegerFacts::fits(Type type) const {
  const unsigned bits = type.getIntOrFloatBitWidth();
  return bits == 1 ? low >= 0 && high <= 1 : llvm::isIntN(bits, low) && llvm::isIntN(bits, high);
}

IntegerFacts IntegerFacts::in(Type type) const {
  if (!type.isInteger() || fits(type)) return *this;
  const unsigned bits = type.getIntOrFloatBitWidth();
  return bits == 1 ? Facts{1, 0, 1} : Facts{multiple, llvm::minIntN(bits), llvm::maxIntN(bits)};
}

IntegerFacts host_facts_of(Value value) {
  llvm::SmallDenseMap<Value, Facts, 16> found;
  return search(value, search_depth, found);
}

bool is_multiple_of(Value value, int64_t divisor) { return divides_within(divisor, value, 8); }

SmallVector<IntegerFacts> solve_integers(ProgramOp program, ArrayRef<Value> values) {
  const DataFlow<Facts> solved(program, derive);
  return llvm::map_to_vector(values, [&](Value x) { return solved.of(x).in(x.getType()); });
}

}  // namespace kiln::ir
