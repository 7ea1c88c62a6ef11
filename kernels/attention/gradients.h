#pragma once

#include "kernels/attention/block_lists.h"

// The backward pass. A block keeps a tile of keys and values with their gradients, and goes through
// the queries that see them. Its part of the gradient of q is added to a workspace, in no fixed
// order; or a second kernel, whose blocks keep queries, computes that gradient alone.
namespace kiln::kernels::detail {

/// What the launches of one backward pass share.
struct Backward {
  Backward(const Problem& problem, const Tensor& given, bool deterministic);

  /// The number of a sequence's first tile of queries.
  Value first_tile(const Sequence& sequence) const;
  /// A tile's accumulator lies in the order that tensor cores hold it in, as lines of 128.
  int64_t dq_lines() const { return rows * dq_size / 128; }
  /// Those of the block's tile, in a grid of tiles, heads and batch entries.
  Tensor own_dq() const;
  static Value as_lines(const Value& acc);
  Value from_lines(const Value& lines) const;

  /// Whether logits count from their row's top; attention_statistics.cpp says why.
  Value is_refined() const { return load(refined) != 0; }
  static Value below_tops(const Value& logits, const Value& is_refined,
                          const std::function<Value()>& tops);
  /// The softmax again, from masked logits and each row's log-sum-exp in base 2.
  Value weights(const Value& logits, const Value& level) const;
  /// What a weight's centred gradient is multiplied by, to give that of its scaled product.
  Value derivatives(const Scoring& scoring, const Value& products, const Value& query,
                    const Value& key, const Value& weights) const;

  const Problem& p;
  BlockLists by_queries, by_keys;
  Tensor grad;
  DType type;
  bool warpgroups = false, has_large_tiles = false, adds = false;
  int64_t rows = 0, keys = 0;  ///< In a tile.
  /// Keys are so few that their tiles fill the device only a few times, or not at all.
  bool has_few_blocks = false;
  /// So many blocks share the heads and queries that see a tile of keys. A launch adds their parts.
  std::optional<Value> parts;
  bool by_heads = false;  ///< Each part is one head of queries.
  /// If `adds`, the gradient of q and the keys that it comes from are padded to this width, so that
  /// each of two warpgroups can take half.
  int64_t dq_size = 0;
  Value tiles;        ///< Of queries.
  Tensor statistics;  ///< For each tile, its rows' levels, means and tops.
  Tensor refined;     ///< Not 0 if some row's `lse` is too coarse to use.
  Tensor dq_acc;      ///< The accumulator of the gradient of q, if `adds`.
};

/// The queries of one tile.
struct QueryTile {
  QueryTile(const Problem& p, const Value& batch, const Value& head, const Value& tile,
            int64_t count);
  Tensor of(const Tensor& x, int64_t width) const;
  /// Tile `j` of this head's keys or values.
  Value fetch(const Tensor& x, const Value& j, const Shape& shape) const;
  /// The tiles of `width` keys that it may see.
  Walk walk(const BlockLists& lists, int64_t width) const;

  const Problem& problem;
  Scoring scoring;
  Value first;
  int64_t count;
};

/// Launches what fills `statistics` and clears `dq_acc`.
void prepare_statistics(const Backward& pass, const Tensor& out, const Tensor& lse);
/// With `parts`, `dk` and `dv` have that many heads for each of k's.
void find_key_gradients(const Backward& pass, const Tensor& dk, const Tensor& dv);

}  // namespace kiln::kernels::detail
