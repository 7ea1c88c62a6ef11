#pragma once

#include "kernels/attention/problem.h"

namespace kiln::kernels::detail {

/// The tiles that one tile of rows meets, in a loop over `steps`.
struct Walk {
  TileRange steps;
  /// A step's tile, by its number.
  std::function<Value(const Value& step)> tile = [](const Value& step) { return step; };
  /// With minus infinity for what a partial block hides. `rows` is [m, 1].
  std::function<Value(const Value& logits, const Value& step, const Value& rows)> masked =
      [](const Value& logits, const Value&, const Value&) { return logits; };
};

/// A block-sparse mask, as a list for each row of blocks of those that are not hidden. The rows are
/// queries, or `by_keys`, keys. For a call with no such mask it lists nothing, and costs nothing.
class BlockLists {
 public:
  static constexpr int64_t side = 128;

  /// Launches what checks the mask and makes the lists.
  BlockLists(const Problem& problem, bool by_keys);

  /// For the rows from `first_row` on, which lie in one block, in tiles of `width`. Without a mask,
  /// it goes through the tiles `otherwise`.
  Walk walk(const Scoring& scoring, const Value& first_row, int64_t width,
            const TileRange& otherwise) const;

 private:
  void list_row(const Problem& problem, const Tensor& kinds, const Value& number) const;
  void pack_pattern(const Value& number) const;
  Value is_seen(const Scoring& scoring, const Value& kind, const Value& rows, const Value& first,
                int64_t width) const;

  const AttentionOptions& options_;
  bool by_keys_;
  Tensor lists_;    ///< [batch, heads, rows, place in the list, 2]: a block's column and kind.
  Tensor lengths_;  ///< [batch, heads, rows]: how many keys or queries the listed blocks have.
  Tensor bits_;     ///< The patterns, with a bit for each column.
};

}  // namespace kiln::kernels::detail
