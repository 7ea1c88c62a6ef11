#include "dsl/trace/formula.h"

#include "dsl/core/math.h"
#include "dsl/trace/operands.h"

namespace kiln::detail {

Formula::Formula(const Values& inputs) : count_(std::ssize(inputs)) {
  for (const Value& input : inputs) inputs_.push_back(as_index(input, "a size"));
}

Formula::Term Formula::step(int64_t number) {
  Term term(number);
  term.formula_ = this;
  return term;
}

int64_t Formula::step_for(int64_t constant) {
  const auto [entry, is_new] = constants_.try_emplace(constant, count_);
  if (!is_new) return entry->second;
  steps_.insert(steps_.end(), {static_cast<int64_t>(Expr::Op::constant), constant});
  return count_++;
}

Formula::Term Formula::Term::apply(Expr::Op op, std::initializer_list<Term> operands) {
  const Term *first = operands.begin(), *last = operands.end() - 1;
  Formula& formula = *std::find_if(first, last, [](Term x) { return x.formula_; })->formula_;
  const bool scales = op == Expr::Op::mul || op == Expr::Op::div;
  if ((scales || op == Expr::Op::add) && !last->formula_ && last->number_ == (scales ? 1 : 0))
    return *first;
  llvm::SmallVector<int64_t, 4> words{static_cast<int64_t>(op)};
  for (const Term& x : operands)
    words.push_back(x.formula_ ? x.number_ : formula.step_for(x.number_));
  llvm::append_range(formula.steps_, words);
  return formula.step(formula.count_++);
}

Value Formula::result() const {
  Trace& trace = tracing();
  return trace.wrap(trace.compute<ir::FormulaOp>(trace.type_of(i64), trace.get(inputs_), steps_),
                    i64);
}

}  // namespace kiln::detail
