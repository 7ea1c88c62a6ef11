// Exact division of f32 tiles. For each `div.rn`, ptxas emits a test of the operands' ranges and a
// branch, so a thread's quotients run one after another. Here many share one test, and where it
// passes, they run side by side and share the reciprocals of a broadcast divisor.

#include "compiler/lowering/lowering.h"

namespace kiln::ir {

namespace {

constexpr size_t fewest_together = 8, most_together = 16;
/// Between this and its reciprocal, no step below overflows or loses bits to underflow.
constexpr float largest = 0x1p60F;

// One Newton step gives the rounded reciprocal, with which one correction gives the rounded
// quotient (Brisebarre, Muller and Raina, 2004).
constexpr const char* reciprocal_text =
    "{\n.reg .f32 rough, error;\nrcp.approx.ftz.f32 rough, $1;\nneg.f32 error, $1;\n"
    "fma.rn.f32 error, error, rough, 1.0;\nfma.rn.f32 $0, error, rough, rough;\n}";
constexpr const char* quotient_text =
    "{\n.reg .f32 rough, rest;\nmul.rn.f32 rough, $1, $3;\nneg.f32 rest, $2;\n"
    "fma.rn.f32 rest, rest, rough, $1;\nfma.rn.f32 $0, rest, $3, rough;\n}";

/// A NaN passes, since its quotient is NaN either way.
Value are_moderate(Lowering& at, ArrayRef<Value> numbers) {
  const Value top = at.emit<arith::ConstantOp>(at.getF32FloatAttr(largest)),
              bottom = at.emit<arith::ConstantOp>(at.getF32FloatAttr(1 / largest));
  Value least, most;
  for (const Value number : numbers) {
    const Value size = at.make<LLVM::FAbsOp>(number);
    least = least ? at.make<arith::MinNumFOp>(least, size) : size;
    most = most ? at.make<arith::MaxNumFOp>(most, size) : size;
  }
  return at.both(at.make<arith::CmpFOp>(arith::CmpFPredicate::OGE, least, bottom),
                 at.make<arith::CmpFOp>(arith::CmpFPredicate::OLE, most, top));
}

/// Moves the steps that make a divisor from one number, as in 1 + exp(-x), to the builder's place.
/// ptxas moves nothing past the branches of earlier groups, so all divisors would be alive at once.
void compute_here(Lowering& at, Value divisor) {
  SmallVector<Operation*> steps;
  for (Operation* op = divisor.getDefiningOp(); op && op->getBlock() == at.getInsertionBlock();) {
    const auto inputs = llvm::filter_to_vector(
        op->getOperands(), [](Value input) { return !matchPattern(input, m_Constant()); });
    auto call = dyn_cast<LLVM::CallOp>(op);
    const bool only_computes = call ? call.getCallee().value_or("").starts_with("__nv_")
                                    : isMemoryEffectFree(op) && op->getNumRegions() == 0;
    if (!only_computes || inputs.size() != 1 ||
        (steps.empty() ? !op->use_empty() : !op->hasOneUse()))
      break;
    steps.push_back(op);
    op = inputs.front().getDefiningOp();
  }
  for (Operation* op : llvm::reverse(steps))
    op->moveBefore(at.getInsertionBlock(), at.getInsertionPoint());
}

Registers divide(Lowering& at, ArrayRef<Value> dividends, ArrayRef<Value> divisors) {
  for (const Value divisor : divisors) compute_here(at, divisor);
  llvm::SetVector<Value> operands(dividends.begin(), dividends.end());
  operands.insert_range(divisors);
  const auto instructions = [&](const char* text, ValueRange inputs) {
    return at.ptx(text, at.getF32Type(), inputs, {.pure = true}).front();
  };
  auto branch = at.emit<scf::IfOp>(ValueRange(dividends).getTypes(),
                                   are_moderate(at, operands.getArrayRef()), true);
  const OpBuilder::InsertionGuard guard(at);
  at.setInsertionPointToStart(branch.thenBlock());
  DenseMap<Value, Value> reciprocals;
  Registers quick, general;
  for (auto [a, b] : llvm::zip_equal(dividends, divisors)) {
    Value& reciprocal = reciprocals[b];
    if (!reciprocal) reciprocal = instructions(reciprocal_text, b);
    quick.push_back(instructions(quotient_text, {a, b, reciprocal}));
  }
  at.emit<scf::YieldOp>(quick);
  at.setInsertionPointToStart(branch.elseBlock());
  for (auto [a, b] : llvm::zip_equal(dividends, divisors))
    general.push_back(at.make<arith::DivFOp>(a, b));
  at.emit<scf::YieldOp>(general);
  return branch.getResults();
}

/// LLVM multiplies by the reciprocal of such a constant.
bool has_exact_inverse(Value divisor) {
  APFloat number(0.0F);
  return matchPattern(divisor, m_ConstantFloat(&number)) && number.getExactInverse(nullptr);
}

}  // namespace

bool lower_quotients(Lowering& at, arith::DivFOp op) {
  if (!is_tile(op) || !getElementTypeOrSelf(op.getType()).isF32()) return false;
  const Registers dividends = at.registers_of(op.getLhs()), divisors = at.registers_of(op.getRhs());
  const size_t count = at.distribution_of(op).register_count();
  // Broadcast operands repeat.
  llvm::MapVector<std::pair<Value, Value>, Value> quotients;
  const auto operands_at = [&](size_t i) {
    return std::pair(dividends[std::min(i, dividends.size() - 1)],
                     divisors[std::min(i, divisors.size() - 1)]);
  };
  for (size_t i = 0; i < count; ++i) quotients[operands_at(i)];
  if (quotients.size() < fewest_together || has_exact_inverse(divisors.front())) return false;

  for (size_t first = 0; first < quotients.size(); first += most_together) {
    const auto group = llvm::make_range(
        quotients.begin() + static_cast<ptrdiff_t>(first),
        quotients.begin() +
            static_cast<ptrdiff_t>(std::min(first + most_together, quotients.size())));
    Registers a, b;
    for (const auto& [operands, _] : group)
      a.push_back(operands.first), b.push_back(operands.second);
    for (auto [entry, quotient] : llvm::zip_equal(group, divide(at, a, b))) entry.second = quotient;
  }
  Registers results;
  for (size_t i = 0; i < count; ++i) results.push_back(quotients[operands_at(i)]);
  at.set(op, results);
  return true;
}

}  // namespace kiln::ir
