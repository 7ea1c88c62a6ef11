#pragma once

#include "dsl/online_softmax.h"
#include "kernels/attention/problem.h"

namespace kiln::kernels::detail {

/// Splits each row's keys among several blocks, where the rows alone are too few to fill the
/// device. Each block stores the result for its share of the keys, and a later launch joins the
/// shares in a fixed order. An empty share changes no bit of the result.
class KeySplit {
 public:
  static constexpr int64_t most_shares = 128;

  /// The number of shares that should be fastest for so many blocks of `rows` rows, on a device
  /// with `places` for blocks. It fills those at least `least_waves` times, if the keys allow.
  static Value count_shares(const Value& blocks, const Value& rows, const Value& keys,
                            const Value& places, const Value& least_waves = 1);
  /// Share number `share` of `tiles`.
  static TileRange share_of(const TileRange& tiles, const Value& share, const Value& shares);

  /// `result` is [batch, heads, rows, size]. With one share, blocks store to it themselves.
  KeySplit(Attended result, const Value& shares, SoftmaxOptions softmax);

  const Value& shares() const { return shares_; }
  /// Stores a block's normalised result. `at` is its batch entry, head, share, row and column.
  void store_share(const Values& at, const Value& result, const OnlineSoftmax& softmax) const;
  /// Launches the join. Its first `extra_blocks` run `extra` instead, with their number.
  /// They do so beside the launch before, and must wait for it to use anything but the call's
  /// inputs.
  void join(const Value& extra_blocks = 0,
            const std::function<void(const Value&)>& extra = {}) const;

  /// Joins tile `index` of the rows of `partial`[shares, rows, size], whose levels and totals are
  /// in `softmaxes`[shares, rows, 2]. `tile` has the rows, the shares that are loaded together, and
  /// the columns. Gives the results, and their log-sum-exps.
  static std::pair<Value, Value> join_rows(const Tensor& partial, const Tensor& softmaxes,
                                           const Value& index, const Shape& tile,
                                           const SoftmaxOptions& options);

 private:
  Attended result_;
  Value shares_;
  SoftmaxOptions softmax_;
  Tensor partial_out_;
  Tensor partial_softmax_;  ///< Each share's level and total. Their log-sum-exp would be rounded.
};

}  // namespace kiln::kernels::detail
