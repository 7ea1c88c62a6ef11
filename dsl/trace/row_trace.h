#pragma once

#include "dsl/row_graph.h"
#include "dsl/trace/derivatives.h"

namespace kiln::detail {

/// A row function while it is traced, on tiles of one axis whose extent stands for any length.
struct RowTrace {
  /// A value that a launcher can find in a better way than by the operations that were traced.
  struct Statistic {
    RowGraph::Kind kind;
    llvm::SmallVector<mlir::Value> operands;
    MathOptions math;
  };

  RowTrace(int64_t traced, const Value& real) : extent(traced), length(real) {}

  static thread_local RowTrace* active;

  int64_t extent;
  Value length;
  llvm::DenseMap<mlir::Value, Statistic> statistics;
  llvm::SmallVector<mlir::Value> inputs, results;
  std::vector<DType> result_types;
  mlir::Operation* last_forward = nullptr;  ///< If the gradient's operations follow it.
};

}  // namespace kiln::detail
