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

int64_t Formula::add(llvm::ArrayRef<int64_t> words) {
  std::array<int64_t, 4> all{};
  llvm::copy(words, all.begin());
  const auto [entry, is_new] = known_.try_emplace({all[0], all[1], all[2], all[3]}, count_);
  if (!is_new) return entry->second;
  llvm::append_range(steps_, words);
  return count_++;
}

Formula::Term Formula::Term::apply(Expr::Op op, std::initializer_list<Term> operands) {
  const Term *first = operands.begin(), *last = operands.end() - 1;
  if (op == Expr::Op::select && !first->formula_) return first->number_ ? first[1] : *last;
  const Term* computed = llvm::find_if(operands, [](Term x) { return x.formula_; });
  if (computed == operands.end()) {
    const std::array<Expr, 3> all{
        {{.value = first->number_}, {.value = last->number_}, {op, 0, 1}}};
    return evaluate(all, 2, {}, {});
  }
  Formula& formula = *computed->formula_;
  const bool scales = op == Expr::Op::mul || op == Expr::Op::div;
  if ((scales || op == Expr::Op::add) && !last->formula_ && last->number_ == (scales ? 1 : 0))
    return *first;
  llvm::SmallVector<int64_t, 4> words{static_cast<int64_t>(op)};
  for (const Term& x : operands)
    words.push_back(x.formula_
                        ? x.number_
                        : formula.add({static_cast<int64_t>(Expr::Op::constant), x.number_}));
  return formula.step(formula.add(words));
}

Value Formula::result() const {
  Trace& trace = tracing();
  return trace.wrap(trace.compute<ir::FormulaOp>(trace.type_of(i64), trace.get(inputs_), steps_),
                    i64);
}

}  // namespace kiln::detail
