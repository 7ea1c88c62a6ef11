#pragma once

#include "kernels/attention/gradients.h"

namespace kiln::kernels::detail {

/// In a launch of `find_key_gradients`: a block's tile of keys, and the queries that see it.
class KeyBlock {
 public:
  /// One tile of queries.
  struct Step {
    const Scoring& scoring;
    const Walk& walk;
    Value number, index;  ///< Of the walk's step, and of its tile.
  };

  explicit KeyBlock(const Backward& backward);

  /// The block's rows of k or v, and of their gradients.
  Tensor of(const Tensor& x, int64_t width) const;
  Tensor result(const Tensor& x, int64_t width) const;
  Tensor rows_of(const Tensor& x, const Step& step, int64_t width) const;
  /// [3, rows]: the levels, means and tops.
  Tensor statistics(const Step& step) const;
  void for_each_tile(const std::function<void(const Step&)>& body) const;
  /// The weights and their derivatives, for the block's keys from `offset` on. `statistic` loads a
  /// row of the statistics.
  std::pair<Value, Value> weigh(const Step& step, const Value& products,
                                const std::function<Value(int)>& statistic,
                                const Value& offset = 0) const;

  const Backward& pass;
  Sequence at;
  Value first_tile;  ///< Of the sequence's queries.

 private:
  Value key_head_, own_head_;  ///< The latter counts parts too.
  Value first_key_, is_refined_;
};

/// Hopper's schedule for 128 keys, made by hand. The compiler's is 4 to 8% slower, and cannot add
/// to the gradient of q.
void find_by_warpgroups(const KeyBlock& own, const Tensor& dk, const Tensor& dv);

}  // namespace kiln::kernels::detail
