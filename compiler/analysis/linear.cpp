#include "compiler/analysis/linear.h"

namespace kiln::ir {

namespace {

/// Keeps every factor far from overflow, however the operations nest.
constexpr int64_t greatest_factor = int64_t{1} << 31;

/// Whether widening `value` gives its form's exact sum.
bool never_wraps(Value value, const Linear& form) {
  const auto [low, high] = form.bounds();
  const unsigned bits = value.getType().getIntOrFloatBitWidth();
  return low >= llvm::minIntN(bits) && high <= llvm::maxIntN(bits);
}

}  // namespace

std::optional<int64_t> constant_factor(Operation* op) {
  if (!isa<arith::MulIOp, arith::ShLIOp>(op)) return std::nullopt;
  const std::optional<int64_t> by = constant_of(op->getOperand(1));
  if (!by || !llvm::isInt<32>(*by)) return std::nullopt;
  if (isa<arith::MulIOp>(op)) return by;
  return *by >= 0 && *by < 31 ? std::optional(int64_t{1} << *by) : std::nullopt;
}

Linear& Linear::add(const Linear& other, int64_t factor) {
  constant += other.constant * factor;
  for (auto [value, own] : other.terms)
    if ((terms[value] += own * factor) == 0) terms.erase(value);
  return *this;
}

bool Linear::is_modest() const {
  const auto is_small = [](int64_t n) { return n >= -greatest_factor && n <= greatest_factor; };
  return is_small(constant) && llvm::all_of(llvm::make_second_range(terms), is_small);
}

std::pair<__int128, __int128> Linear::bounds() const {
  __int128 low = constant, high = constant;
  for (auto [value, factor] : terms) {
    const IntegerFacts facts = host_facts_of(value);
    low += __int128{factor} * (factor > 0 ? facts.low : facts.high);
    high += __int128{factor} * (factor > 0 ? facts.high : facts.low);
  }
  return {low, high};
}

Linearizer::Linearizer(ProgramOp program) {
  SmallVector<Value> required;
  for (Operation& op : *program.getBody())
    if (isa<RequireOp, GuardOp>(op)) required.push_back(op.getOperand(0));
  for (DenseSet<Value> seen; !required.empty();) {
    const Value condition = required.pop_back_val();
    if (!seen.insert(condition).second) continue;
    if (auto both = condition.getDefiningOp<arith::AndIOp>())
      llvm::append_range(required, both->getOperands());
    auto compare = condition.getDefiningOp<arith::CmpIOp>();
    if (compare && compare.getPredicate() == arith::CmpIPredicate::eq &&
        llvm::all_of(compare->getOperands(),
                     [](Value side) { return side.getDefiningOp<ArgumentOp>(); }))
      equal_.unionSets(compare.getLhs(), compare.getRhs());
  }
}

Linear Linearizer::of(Value value, int depth) const {
  Linear whole;
  whole.terms[equal_.contains(value) ? equal_.getLeaderValue(value) : value] = 1;
  Linear form{constant_of(value).value_or(0)};
  Operation* op = value.getDefiningOp();
  if (constant_of(value)) return form.is_modest() ? form : whole;
  if (!op || depth == 0) return whole;
  const auto operand = [&](int index) { return of(op->getOperand(index), depth - 1); };
  if (isa<AssumeOp>(op)) return of(op->getOperand(0), depth);
  if (isa<arith::ExtSIOp>(op)) {
    form = operand(0);
    if (never_wraps(op->getOperand(0), form)) return form;
  }
  if (isa<arith::AddIOp, arith::SubIOp>(op))
    form = operand(0).add(operand(1), isa<arith::AddIOp>(op) ? 1 : -1);
  else if (const std::optional<int64_t> by = constant_factor(op))
    form.add(operand(0), *by);
  else
    return whole;
  return form.is_modest() ? form : whole;
}

}  // namespace kiln::ir
