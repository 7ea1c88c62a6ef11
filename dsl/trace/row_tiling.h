#pragma once

#include <optional>

#include "dsl/rows.h"

namespace mlir {
class Operation;
}

// How `for_rows` cuts a tensor up, and what a block knows of its part.
namespace kiln::detail {

/// A tensor as [groups, rows, length]. Rows along the last axis make one group.
Tensor as_rows(const Tensor& tensor, int axis);
/// How many elements make 16 bytes.
inline int run_of(const Tensor& tensor) { return 16 / size_of(tensor.dtype()); }
/// Whether the rows along the last axis follow each other with no gap.
bool is_dense(const Tensor& tensor);
/// Whether all rows are one stride apart, so that their shifts repeat.
bool is_evenly_spaced(const Tensor& x);
/// Whether each row of `other` is as far from a 16-byte boundary as that row of `x`.
bool shifts_like(const Tensor& other, const Tensor& x);
/// Among the options' column sums, one that is a matrix.
const Tensor* sums_by_run(const RowsOptions& options);
inline DType column_sum_type(const Tensor& sums) { return sums.dtype() == f64 ? f64 : f32; }

struct RowTiling {
  int64_t rows = 1, columns = 1;  ///< Of one block's chunk.
  int warps = 4, cluster = 1;
  /// One chunk for each block of the cluster covers the row.
  bool held = true;
  /// Each row is read through a window that starts on the 16-byte boundary before it.
  bool shifted = false;
  /// Short rows move as one run, through shared memory, and each thread holds whole rows.
  bool packed = false;
  /// A block with column sums copies its next chunks to shared memory while it works. They take the
  /// place of the sums, which go to registers.
  bool ahead = false;
};

RowTiling choose_row_tiling(const Tensor& x, int axis, const RowsOptions& options);

}  // namespace kiln::detail

struct kiln::Rows::State {
  /// Streamed rows with column sums take two launches. The first only reduces, and saves the
  /// results. The second is tiled by columns, loads those results, and makes the other passes.
  enum class Phase : uint8_t { all, reducing, storing };
  struct Loaded {
    Tensor tensor;
    double padding;
    Value chunk;
  };

  /// A vector's chunk in shared memory.
  struct Staged {
    Tensor vector, chunk;
    std::optional<Value> pending;  ///< Its copy, if that may still be on its way.
  };

  /// Where this block's chunk starts in round `round` of a pass.
  Value origin_of(const Value& round) const;
  /// How many of this block's chunks reach into the row.
  Value rounds() const;
  /// Whether the cluster's chunks are known to be the row, with nothing outside it.
  bool is_exact() const;
  /// Of the current chunk.
  const Value& origin(Location where) const;
  void visit(const Value& round, const std::function<void()>& body, Location where);
  /// [groups, rows, ...], without the rows that are another block's.
  Tensor own_rows(const Tensor& rows) const;
  /// The chunk at `origin` of the rows from `row` on.
  Tensor window(const Tensor& tensor, const Value& row, const Value& origin) const;
  /// The chunk at `origin` of a vector's shifted copy, if it has one.
  std::optional<Tensor> shifted_window(const Tensor& vector, const Value& origin) const;

  Tensor x;
  int axis = 0;
  detail::RowTiling tiling;
  Value group, first_row, shift;
  std::optional<Value> end_row;  ///< Of the run that has column sums of its own, if chunks pass it.
  Value place;                   ///< Among the blocks that share the rows.
  std::optional<Value> next_row;  ///< The first of those to prefetch, if any.
  mlir::Operation* lone_prefetch =
      nullptr;  ///< The condition around a small block's only prefetch.
  Phase phase = Phase::all;
  std::vector<std::vector<Tensor>>* saved = nullptr;  ///< The results of each reducing pass.
  size_t next_saved = 0;
  /// Each of the options' `per_column`, and a table whose row s is that tensor after s zeros.
  std::vector<std::pair<Tensor, Tensor>> shifted_copies;
  std::vector<Staged> staged;
  /// For each column sum, what adds a chunk to this block's running totals.
  std::vector<std::function<void(const Value&)>> totals;
  std::optional<Value> current;
  std::vector<Loaded> loaded;
};
