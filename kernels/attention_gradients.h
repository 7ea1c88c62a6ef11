#pragma once

#include "kiln/kernels/attention_problem.h"

// The backward pass. A block keeps a tile of keys and values with their gradients, and goes through
// the queries that see them. Its part of the gradient of q is added to a workspace, in no fixed
// order; or a second kernel, whose blocks keep queries, computes that gradient alone.
namespace kiln::kernels::detail {

/// What the launches of one backward pass share.
struct Backward {
  Backward(const Problem& problem, const Tensor& given, bool deterministic);

  /// A tile's sums lie in the order that tensor cores hold them in, as lines of 128.
  int64_t sum_lines() const { return rows * p.key_size / 128; }
  static Value as_lines(const Value& sums);
  Value from_lines(const Value& lines) const;

  /// The softmax again, from each row's log-sum-exp in base 2.
  Value weights(const Scoring& scoring, const Value& products, const Value& query, const Value& key,
                const Value& at_edge, const Value& level) const;
  /// What a weight's centred gradient is multiplied by, to give that of its scaled product.
  Value gains(const Scoring& scoring, const Value& products, const Value& query, const Value& key,
              const Value& weights) const;

  const Problem& p;
  Tensor grad;
  DType type;
  bool warpgroups = false, adds = false;
  int64_t rows = 0, keys = 0;  ///< In a tile.
  Value tiles;                 ///< Of queries.
  Tensor statistics;           ///< For each tile, its rows' levels and then their means.
  Tensor sums;                 ///< The gradient of q, if `adds`.
};

void find_key_gradients(const Backward& pass, const Tensor& dk, const Tensor& dv);

}  // namespace kiln::kernels::detail
