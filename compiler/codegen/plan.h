#pragma once

#include "compiler/ir/dialect.h"
#include "runtime/plan.h"

namespace kiln::ir {

/// Writes host values as a plan's expressions.
class Expressions {
 public:
  explicit Expressions(std::vector<kiln::detail::Expr>& list) : list_(list) {}

  kiln::detail::ExprId of(Value value);

 private:
  kiln::detail::ExprId translate(Operation* op);
  kiln::detail::ExprId spliced(FormulaOp formula, SmallVector<kiln::detail::ExprId> ids);
  kiln::detail::ExprId add(const kiln::detail::Expr& expression);
  kiln::detail::ExprId constant(int64_t value);
  kiln::detail::ExprId wrapped(kiln::detail::ExprId id, Type type);

  std::vector<kiln::detail::Expr>& list_;
  DenseMap<Value, kiln::detail::ExprId> known_;
};

/// Fills in all but the signature, from a program whose launches are outlined.
void build_plan(ProgramOp program, kiln::detail::Plan& plan);

}  // namespace kiln::ir
