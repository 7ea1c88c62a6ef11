#pragma once

#include "kernels/attention/key_split.h"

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

  /// q is [batch, heads, tokens, size], and `cache` [pages, heads, page size, size].
  Paged(const Tensor& q, const Tensor& cache, const Value& value_size, const Tensor& page_table,
        const Tensor& lengths, AttentionOptions options);

  /// Launches `body`, which ends in `finish`, and then a second launch that joins the shares
  /// and checks the page table. In the first, a check would slow wgmma down.
  void run(Tiles tiles, const std::function<void(const Share&)>& body);

  /// `width` columns of this block's queries.
  Tensor queries(int64_t width) const;
  /// Copies tile `tile` of the keys, from `column` on. What is on no page reads as zeros.
  void fetch(const Share& share, const Tensor& cache, const Value& tile, const Value& column,
             const Tensor& to) const;
  /// The softmax of the block's rows, which has seen the sinks if this share is the first.
  OnlineSoftmax start_softmax(const Share& share, int parts) const;
  /// The masked logits of one tile of products.
  Value logits(const Share& share, const Value& products, const Value& tile) const;
  /// Zeroes the values that no query sees, since a NaN survives a weight of zero.
  void clear_unused(const Share& share, const Value& tile, const std::vector<Tensor>& values) const;
  /// Stores the block's columns from `column` on, through `staging` if that is given.
  void finish(const Value& out, const OnlineSoftmax& softmax, const Value& column,
              const std::optional<Tensor>& staging = {}) const;

  Value row_count() const { return q_.dim(2); }
  bool has_aligned_queries() const { return has_aligned_rows({q_}); }

 private:
  Tensor by_rows(const Tensor& x) const;
  Value page_of(const Share& share, const Value& key) const;
  Value count_shares(const Value& keys) const;
  Share own_share() const;
  /// The scoring of the block's rows, and each one's token.
  std::pair<Scoring, Value> own_rows(const Share& share) const;
  /// Stops if a sequence has a wrong length, or keys to be seen on a page that does not exist.
  void check_sequence(const Value& batch) const;

  AttentionOptions options_;
  Tensor cache_, page_table_, lengths_, q_, out_;
  std::optional<KeySplit> split_;
  Value tokens_;
  int64_t page_size_ = 0;
  Tiles tiles_{};
};

/// Serves every target and type. Without `v`, the values are the keys' first `value_size` columns.
void decode_by_tiles(Paged& paged, const Tensor& k, const std::optional<Tensor>& v,
                     int64_t value_size);

}  // namespace kiln::kernels::detail
