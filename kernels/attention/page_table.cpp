#include "kernels/attention/page_table.h"

#include "kernels/common.h"

namespace kiln::kernels::detail {

PageTable::PageTable(const Tensor& table, std::optional<Tensor> lengths, const Tensor& cache)
    : table_(table),
      lengths_(std::move(lengths)),
      pages_(cache.dim(0)),
      page_size_(specialize(cache.dim(2))) {
  require(table.rank() == 2 && is_integer(table.dtype()),
          has_holes() ? "indices must be integers, [tokens, keys of a token]"
                      : "page_table must be integers, [batch, pages of a sequence]");
  require(page_size_ > 0, "a page must hold a key");
  if (!lengths_) return;
  require(is_integer(lengths_->dtype()), "lengths must be integers");
  require(lengths_->rank() == 1, "lengths must be [batch]");
  require(lengths_->dim(0) == sequences(),
          "page_table and lengths must both have a row for each batch entry");
}

Value PageTable::length_of(const Value& sequence) const {
  return lengths_ ? cast(clamp(gather(*lengths_, {sequence}), 0, room()), index_type()) : room();
}

Value PageTable::pages_of(const Value& sequence, const Value& keys, const Value& is_seen) const {
  // Saying that no key is negative spares a signed division for each.
  const Value page = gather(table_, {sequence, maximum(keys, 0) / page_size_});
  return where(is_seen, cast(page, index_type()), -1);
}

Tensor PageTable::rows_of(const Tensor& cache, const Value& head, const Value& pages,
                          const Value& keys, const Value& column, int64_t width) const {
  return cache.select(1, head)
      .window({1, 1, width}, {0, 0, column})
      .take(0, {pages, maximum(keys, 0) % page_size_});
}

void PageTable::check_starts(const Tensor& starts) const {
  require(is_integer(starts.dtype()), "query_starts must be integers");
  require_shape(starts, {sequences() + 1},
                "query_starts must have one entry more than there are sequences");
}

void PageTable::check_sequence(const Value& sequence, const Value& first_seen) const {
  const int64_t width = page_size_ < 8 ? 4096 : 512;
  if (lengths_) {
    const Value given = load((*lengths_)[sequence]);
    check(given >= 0 && given <= room(),
          "lengths[{}] is {}, but page_table has room for 0 to {} keys", {sequence, given, room()});
  }
  const Value end = cdiv(length_of(sequence), page_size_);
  for (Value first : range(maximum(first_seen, 0) / page_size_, end, width)) {
    const Value page = load(table_.window({width}, {sequence, first}));
    const Value place = first + arange(width);
    check(place >= end || (page >= (has_holes() ? -1 : 0) && page < pages_),
          has_holes() ? "indices[{}][{}] is {}, but the cache has {} keys"
                      : "page_table[{}][{}] is {}, but the cache has {} pages",
          {sequence, place, page, pages_});
  }
}

void check_cache(const Tensor& k, const Tensor& v, DType type) {
  require(k.rank() == 4 && v.rank() == 4, "k and v must be [pages, heads, page size, size]");
  require_shape(v, {k.dim(0), k.dim(1), k.dim(2), v.dim(3)}, "the pages of k and v differ");
  require(k.dtype() == v.dtype(), "k and v must have one type");
  require(k.dtype() == type || k.dtype() == e4m3 || k.dtype() == e5m2,
          "the cache must hold q's type, or fp8");
  require(k.dim(1) > 0, "the cache must have a head");
  require(minimum(k.dim(3), v.dim(3)) >= 1 && maximum(k.dim(3), v.dim(3)) <= 256,
          "a head size must be from 1 to 256");
}

std::optional<Tensor> for_each_head(const std::optional<Tensor>& scale, const Tensor& cache) {
  if (!scale) return {};
  require_float(*scale);
  require(scale->rank() <= 1 && (scale->numel() == 1 || scale->numel() == cache.dim(1)),
          "a cache's scale is one number, or one for each of its heads");
  return scale->broadcast_to({cache.dim(1)});
}

}  // namespace kiln::kernels::detail
