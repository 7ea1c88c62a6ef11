#include "dsl/slope.h"

#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

/// `source` and all that is computed from it, in its block.
llvm::DenseSet<mlir::Value> dependents_of(mlir::Value source) {
  llvm::DenseSet<mlir::Value> found{source};
  for (mlir::Operation& op : *source.getParentBlock()) {
    op.walk([&](mlir::Operation* inner) {
      if (llvm::any_of(inner->getOperands(), [&](mlir::Value v) { return found.contains(v); }))
        found.insert_range(op.getResults());
    });
  }
  return found;
}

bool is_mask(mlir::Value value) {
  constexpr double highest_mask = -1e4;
  while (llvm::isa_and_present<ir::SplatOp, ir::BroadcastOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  llvm::APFloat number(0.0);
  return matchPattern(value, mlir::m_ConstantFloat(&number)) &&
         number.convertToDouble() <= highest_mask;
}

}  // namespace

bool has_unit_slope(const Operand& logits, const Value& scores) {
  Trace& trace = Trace::in_launch(logits.where, "has_unit_slope");
  mlir::Value source = trace.get(scores), result = trace.get(logits);
  const llvm::DenseSet<mlir::Value> dependents = dependents_of(source);
  llvm::DenseSet<mlir::Value> unit{source};
  const auto is_shift = [&](mlir::Value moving, mlir::Value fixed) {
    return unit.contains(moving) && !dependents.contains(fixed);
  };
  for (mlir::Operation& op : *source.getParentBlock()) {
    const mlir::OperandRange x = op.getOperands();
    const bool keeps_slope =
        llvm::isa<arith::AddFOp>(op) ? is_shift(x[0], x[1]) || is_shift(x[1], x[0])
        : llvm::isa<arith::SubFOp>(op)
            ? is_shift(x[0], x[1])
            : llvm::isa<arith::SelectOp>(op) && llvm::all_of(x.drop_front(), [&](mlir::Value v) {
                return unit.contains(v) || is_mask(v);
              });
    if (keeps_slope) unit.insert(op.getResult(0));
  }
  return unit.contains(result);
}

}  // namespace kiln
