#include "kernels/attention/paged.h"

#include <cmath>
#include <numeric>

#include "dsl/batch_invariance.h"
#include "kernels/common.h"

namespace kiln::kernels::detail {
namespace {

// The grid is row tiles, by heads and shares, by batch: neighbouring blocks read the same keys.
Value own_batch() { return block(2); }

}  // namespace

Paged::Paged(const Tensor& q, const Tensor& cache, const Value& value_size,
             const Tensor& page_table, const Tensor& lengths, AttentionOptions options)
    : options_(std::move(options)), cache_(cache), page_table_(page_table), lengths_(lengths) {
  require(q.rank() == 4, "q must be [batch, heads, tokens, size]");
  require(q.dtype() == bf16 || q.dtype() == f16 || q.dtype() == f32, "q must be bf16, f16 or f32");
  require(cache.dtype() == q.dtype(), "q and the cache must have one type");
  require(cache.dim(1) > 0 && q.dim(1) % maximum(cache.dim(1), 1) == 0,
          "the head count of the cache must divide that of q");
  require(cache.dim(3) == q.dim(3), "the head sizes of q and the cache differ");
  require(page_table.rank() == 2 && is_integer(page_table.dtype()),
          "page_table must be integers, [batch, pages of a sequence]");
  require(page_table.dim(0) == q.dim(0), "page_table must have a row for each batch entry");
  require(is_integer(lengths.dtype()), "lengths must be integers");
  require_shape(lengths, {q.dim(0)}, "lengths must be [batch]");
  page_size_ = specialize(cache.dim(2));
  require(page_size_ > 0 && page_size_ % 8 == 0, "the page size must be a multiple of 8");
  options_.causal = options_.align_end = true;
  options_ = resolved(options_, q.dim(1), specialize(q.dim(3)));
  tokens_ = q.dim(2);
  q_ = by_rows(q);
  out_ = by_rows(output({q.dim(0), q.dim(1), q.dim(2), value_size}, q.dtype()));
}

Tensor Paged::by_rows(const Tensor& x) const {
  return x.unflatten(1, {cache_.dim(1), x.dim(1) / cache_.dim(1)}).flatten(2, 3);
}

/// Where lengths can differ, it takes more than one wave of blocks to even them out.
Value Paged::count_shares(const Value& keys) const {
  const Value blocks = q_.dim(1) * cdiv(q_.dim(2), tiles_.rows),
              places = sm_count() * tiles_.occupancy;
  // This count never falls as `keys` rises, so the page table's is enough for every sequence.
  if (batch_invariant())
    return clamp(minimum(keys / 512, places / maximum(invariant_batch * blocks, 1)), 1,
                 KeySplit::most_shares);
  return KeySplit::count_shares(q_.dim(0) * blocks, minimum(q_.dim(2), tiles_.rows), keys, places,
                                where(q_.dim(0) > 1, tiles_.least_waves, 1));
}

Paged::Share Paged::own_share() const {
  const Value limit = page_table_.dim(1) * page_size_;
  const Value length = cast(clamp(load(lengths_[own_batch()]), 0, limit), index_type());
  const Scoring scoring{options_, {own_batch(), own_batch(), 0, tokens_, 0, length}, {}};
  const Value begin = scoring.visible(0).begin;
  const Value first = begin.defined() ? maximum(begin, 0) / tiles_.keys : 0;
  const auto [own, end] =
      KeySplit::share_of({first, cdiv(length, tiles_.keys)}, block(1) / q_.dim(1),
                         batch_invariant() ? count_shares(length) : split_->shares());
  return {scoring, own, end};
}

std::pair<Scoring, Value> Paged::own_rows(const Share& share) const {
  const Value row = block() * tiles_.rows + iota({tiles_.rows, 1}, 0);
  const Value head = (block(1) % q_.dim(1) * q_.dim(2) + row) / tokens_;
  return {{options_, share.scoring.sequence, head}, row % tokens_};
}

OnlineSoftmax Paged::start_softmax(const Share& share, int parts) const {
  OnlineSoftmax softmax(tiles_.rows, {log2_scale(options_), q_.dtype(), parts});
  if (options_.sinks)
    softmax.restart(where(block(1) < q_.dim(1), own_rows(share).first.sink(), -infinity));
  return softmax;
}

void Paged::run(Tiles tiles, const std::function<void(const Share&)>& body) {
  tiles_ = tiles;
  split_.emplace(Attended{out_}, count_shares(page_table_.dim(1) * page_size_), SoftmaxOptions{});
  launch({.grid = {cdiv(q_.dim(2), tiles.rows), q_.dim(1) * split_->shares(), q_.dim(0)},
          .occupancy = tiles.occupancy,
          .dependent = true},
         [&] {
           start_next_launch();
           wait_for_previous_launch();
           body(own_share());
         });
  split_->join(q_.dim(0), [&](const Value& batch) { check_sequence(batch); });
}

void Paged::check_sequence(const Value& batch) const {
  constexpr int64_t width = 512;
  const Value given = load(lengths_[batch]), limit = page_table_.dim(1) * page_size_;
  check(given >= 0 && given <= limit, "lengths[{}] is {}, but page_table has room for 0 to {} keys",
        {batch, given, limit});
  const Value length = cast(given, index_type()), end = cdiv(length, page_size_);
  const Value begin = Scoring{options_, {batch, batch, 0, tokens_, 0, length}, {}}.visible(0).begin;
  for (Value first : range(begin.defined() ? maximum(begin, 0) / page_size_ : 0, end, width)) {
    const Value page = load(page_table_.window({width}, {batch, first}));
    const Value place = first + arange(width);
    check(place >= end || (page >= 0 && page < cache_.dim(0)),
          "page_table[{}][{}] is {}, but the cache has {} pages",
          {batch, place, page, cache_.dim(0)});
  }
}

Tensor Paged::queries(int64_t width) const {
  return q_.tile({tiles_.rows, width}, {own_batch(), block(1) % q_.dim(1), block(), 0});
}

Value Paged::page_of(const Share& share, const Value& key) const {
  const Value page = load(page_table_[own_batch()][key / page_size_]);
  const Value exists = key < share.scoring.sequence.keys && page >= 0 && page < cache_.dim(0);
  return where(exists, cast(page, index_type()), cache_.dim(0));
}

void Paged::fetch(const Share& share, const Tensor& cache, const Value& tile, const Value& column,
                  const Tensor& to) const {
  const int64_t run = std::gcd(page_size_, tiles_.keys), width = specialize(to.dim(1));
  for (int64_t row = 0; row < tiles_.keys; row += run) {
    const Value key = tile * tiles_.keys + row;
    const Values origin{page_of(share, key), block(1) % q_.dim(1), key % page_size_, column};
    copy(cache.window({run, width}, origin), to.window({run, width}, {row, 0}),
         {.cache = Cache::streaming});
  }
}

Value Paged::logits(const Share& share, const Value& products, const Value& tile) const {
  const auto [scoring, token] = own_rows(share);
  const Value first = tile * tiles_.keys, key = first + iota(products.shape(), 1);
  const Value at_edge = tile >= share.end || scoring.misses_any(0, tokens_, first, tiles_.keys);
  // A tile past the share's end is nobody's.
  const Value seer = where(tile < share.end, token, -scoring.sequence.keys - 1);
  return scoring.masked(scoring.logits(products, token, key), seer, key, at_edge);
}

void Paged::clear_unused(const Share& share, const Value& tile,
                         const std::vector<Tensor>& values) const {
  const Value seen_from = share.scoring.visible(0).begin, first = tile * tiles_.keys;
  const Value begin = seen_from.defined() ? seen_from : 0, end = share.scoring.sequence.keys;
  for (auto _ : when(first < begin || first + tiles_.keys > end)) {
    const Value key = first + iota({tiles_.keys, 1}, 0);
    for (const Tensor& part : values) store(part, 0, {.mask = key < begin || key >= end});
  }
}

void Paged::finish(const Value& out, const OnlineSoftmax& softmax, const Value& column,
                   const std::optional<Tensor>& staging) const {
  const Value head = block(1) % q_.dim(1), share = block(1) / q_.dim(1),
              row = block() * tiles_.rows;
  const Value result = out * softmax.normaliser();
  for (auto _ : when(split_->shares() == 1)) {
    const Tensor to = out_.window(out.shape(), {own_batch(), head, row, column});
    store(staging.value_or(to), cast(result, to.dtype()), {.allow_tma = false});
    if (staging) copy(*staging, to);
  }
  for (auto _ : otherwise())
    split_->store_share(
        {own_batch(), head, share, row, column},
        staging ? arrange(result, TiledMma{"wgmma.m64n8k16.bf16"}.c(out.shape())) : result,
        softmax);
}

}  // namespace kiln::kernels::detail
