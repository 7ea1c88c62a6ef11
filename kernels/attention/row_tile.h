#pragma once

#include "dsl/online_softmax.h"
#include "kernels/attention/block_lists.h"

namespace kiln::kernels::detail {

/// The forward pass for one tile of rows. Dense, packed and paged calls differ only in the views
/// that `products` and `values` load. Row r is query r / group.
struct RowTile {
  /// The tiles of keys that any of the rows may see.
  TileRange key_tiles() const { return scoring.key_tiles(first(), count(), keys); }
  /// Goes through the steps of `walk`, and gives the sums of the values, not yet normalised.
  Value attend(const Walk& walk, OnlineSoftmax& softmax) const;

  Value first() const { return top / group; }
  Value count() const { return (top + rows - 1) / group - first() + 1; }

  Scoring scoring;
  Value top, group;
  int64_t rows, keys, columns;
  /// Of the rows with tile j of the keys; and that tile's values.
  std::function<Value(const Value& j)> products, values;
  /// Where loops are long, most steps need no rescaling, and a test finds that out more quickly.
  bool is_long = false;
  /// Where memory sets the pace, a late product would only hold a stage longer.
  bool may_lag = true;
};

}  // namespace kiln::kernels::detail
