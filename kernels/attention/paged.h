#pragma once

#include "kernels/attention/key_split.h"
#include "kernels/attention/page_table.h"

namespace kiln::kernels::detail {

/// A call that attends over a paged cache. The queries that share a head of the cache are the rows
/// of one matrix. A block takes some of those rows and a share of the keys.
class Paged {
 public:
  struct Tiles {
    int64_t rows, keys;
    int occupancy, least_waves;
  };
  /// What one block does.
  struct Share {
    Scoring scoring;   ///< Of no head in particular.
    Value first, end;  ///< Tiles of keys.
  };

  /// q is [batch, heads, tokens, size], and `cache` [pages, heads, page size, size]. `result` is
  /// shaped as q.
  Paged(const Tensor& q, const Tensor& cache, PageTable table, AttentionOptions options,
        const Attended& result);

  /// Launches `body`, which ends in `finish`, and then a second launch that joins the shares
  /// and checks the page table. In the first, a check would slow wgmma down.
  void run(Tiles tiles, const std::function<void(const Share&)>& body);

  /// `width` columns of this block's queries.
  Tensor queries(int64_t width) const;
  /// Copies the keys from `column` on.
  using Fetch = std::function<void(const Tensor& cache, const Value& column, const Tensor& to)>;
  /// Looks up the pages of a tile of keys, which is best done before waiting for a stage. What is
  /// on no page reads as zeros.
  Fetch look_up(const Share& share, const Value& tile) const;
  /// The softmax of the block's rows, which has seen the sinks if this share is the first.
  OnlineSoftmax start_softmax(const Share& share, int parts) const;
  /// What makes the masked logits of a tile's products. It is best made before them, since it may
  /// start a load.
  std::function<Value(const Value&)> masking(const Share& share, const Value& tile) const;
  /// Zeroes the values that no query sees, since a NaN survives a weight of zero.
  void clear_unused(const Share& share, const Value& tile, const std::vector<Tensor>& values) const;
  /// Stores the block's columns from `column` on, through `staging` if that is given.
  void finish(const Value& out, const OnlineSoftmax& softmax, const Value& column,
              const std::optional<Tensor>& staging = {}) const;

  Value row_count() const { return q_.dim(2); }
  /// Whether a page has too few keys for TMA, so that the producer's threads copy them.
  bool gathers() const { return table_.page_size() % 8 != 0; }
  bool has_aligned_queries() const { return has_aligned_rows({q_}); }

 private:
  Tensor by_rows(const Tensor& x) const;
  Value count_shares(const Value& keys) const;
  Share own_share() const;
  /// The scoring of the block's rows, and each one's token.
  std::pair<Scoring, Value> own_rows(const Share& share) const;

  AttentionOptions options_;
  PageTable table_;
  Tensor cache_, q_;
  Attended result_;
  std::optional<KeySplit> split_;
  Value tokens_;
  Tiles tiles_{};
};

/// Declares the output of q[batch, heads, tokens, size].
Attended decoded(const Tensor& q, const Value& value_size);
/// Serves every target and type. Without `v`, the values are the keys' first `value_size` columns.
void decode_by_tiles(Paged& paged, const Tensor& k, const std::optional<Tensor>& v,
                     int64_t value_size);

}  // namespace kiln::kernels::detail
