#pragma once

#include <tuple>

#include "dsl/core/value.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/DenseMap.h"
#include "runtime/plan.h"

namespace kiln::detail {

/// Host arithmetic on 64 bits that is traced as one operation. Tracing a step of it costs a small
/// part of what an operation on values does, and every call that the disk cache serves is traced.
class Formula {
 public:
  /// A step's result, or a number.
  class Term {
   public:
    Term(int64_t number = 0) : number_(number) {}

    friend Term operator+(Term a, Term b) { return apply(Expr::Op::add, {a, b}); }
    friend Term operator-(Term a, Term b) { return apply(Expr::Op::sub, {a, b}); }
    friend Term operator*(Term a, Term b) { return apply(Expr::Op::mul, {a, b}); }
    friend Term operator/(Term a, Term b) { return apply(Expr::Op::div, {a, b}); }
    friend Term operator%(Term a, Term b) { return apply(Expr::Op::rem, {a, b}); }
    friend Term cdiv(Term a, Term b) { return (a + (b - 1)) / b; }
    friend Term operator>(Term a, Term b) { return apply(Expr::Op::less, {b, a}); }
    friend Term minimum(Term a, Term b) { return apply(Expr::Op::min, {a, b}); }
    friend Term maximum(Term a, Term b) { return apply(Expr::Op::max, {a, b}); }
    friend Term where(Term c, Term a, Term b) { return apply(Expr::Op::select, {c, a, b}); }

   private:
    friend class Formula;
    static Term apply(Expr::Op op, std::initializer_list<Term> operands);

    Formula* formula_ = nullptr;
    int64_t number_;  // With a formula, the step's.
  };

  explicit Formula(const Values& inputs);
  Formula(const Formula&) = delete;
  Formula& operator=(const Formula&) = delete;

  Term input(int index) { return step(index); }
  /// The newest step's result, as an i64.
  Value result() const;

 private:
  Term step(int64_t number);
  /// The number of the step with these words, which is made only once.
  int64_t add(llvm::ArrayRef<int64_t> words);

  Values inputs_;
  std::vector<int64_t> steps_;  // As in `kiln.formula`.
  llvm::DenseMap<std::tuple<int64_t, int64_t, int64_t, int64_t>, int64_t> known_;
  int64_t count_;
};

}  // namespace kiln::detail
