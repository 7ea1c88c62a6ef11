#pragma once

#include "dsl/online_softmax.h"
#include "kernels/attention/block_lists.h"

namespace kiln::kernels::detail {

/// What the forward loop gets for each tile of keys, by its number. Dense, packed and paged calls
/// differ only in the views that these load.
struct Operands {
  std::function<Value(const Value& j)> products, values;
  int64_t keys, columns;  ///< Of the values.
};

struct LoopOptions {
  /// In a long loop most steps need no rescaling, and a test finds that out more quickly.
  bool is_long = false;
  /// Where memory sets the pace, a late product would only hold a stage longer.
  bool may_lag = true;
};

/// The forward pass for a tile of `rows` rows from `top` on. Row r is query r / group.
struct RowTile {
  RowTile(const Value& top, int64_t rows, const Value& group);

  /// Goes through the steps of `walk`, and gives the sums of the values, not yet normalised.
  Value attend(const Scoring& scoring, const Walk& walk, const Operands& operands,
               OnlineSoftmax& softmax, LoopOptions options) const;

  Value row, query;    ///< [rows, 1].
  Value first, count;  ///< Of the queries.
};

}  // namespace kiln::kernels::detail
