#pragma once

#include "kernels/attention.h"

namespace kiln::kernels::detail {

/// Where the keys of a batch of sequences lie in a cache of [pages, heads, page size, size].
class PageTable {
 public:
  /// Without `lengths`, each sequence fills its row, and an entry of -1 is a hole in it.
  PageTable(const Tensor& table, std::optional<Tensor> lengths, const Tensor& cache);

  Value sequences() const { return table_.dim(0); }
  int64_t page_size() const { return page_size_; }
  bool has_holes() const { return !lengths_; }
  /// The most keys that a sequence can have.
  Value room() const { return table_.dim(1) * page_size_; }
  Value length_of(const Value& sequence) const;

  /// The pages of a scalar or a tile of keys. Where `is_seen` is false it is -1, which reads as
  /// zeros, like any page that the cache lacks.
  Value pages_of(const Value& sequence, const Value& keys, const Value& is_seen) const;
  /// So many of a sequence's entries, as [1, count].
  Value row_of(const Value& sequence, const Value& first, int64_t count) const {
    return load(table_.window({1, count}, {sequence, first}));
  }
  /// `width` columns of one head, from `column` on, for a tile of keys that are on `pages`.
  Tensor rows_of(const Tensor& cache, const Value& head, const Value& pages, const Value& keys,
                 const Value& column, int64_t width) const;

  /// Refuses `query_starts` unless they are a list of integers for these sequences.
  void check_starts(const Tensor& starts) const;
  /// Stops if a sequence has a wrong length, or a key from `first_seen` on has no page.
  void check_sequence(const Value& sequence, const Value& first_seen) const;

 private:
  Tensor table_;
  std::optional<Tensor> lengths_;
  Value pages_;
  int64_t page_size_;
};

/// Refuses k and v unless they are the pages of one cache, which holds `type` or fp8.
void check_cache(const Tensor& k, const Tensor& v, DType type);
/// The scale of a cache's elements, which is one number or one for each head, as the latter.
std::optional<Tensor> for_each_head(const std::optional<Tensor>& scale, const Tensor& cache);

}  // namespace kiln::kernels::detail
