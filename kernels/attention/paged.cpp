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

Attended decoded(const Tensor& q, const Value& value_size) {
  require(q.rank() == 4, "q must be [batch, heads, tokens, size]");
  return {output({q.dim(0), q.dim(1), q.dim(2), value_size}, q.dtype())};
}

Paged::Paged(const Tensor& q, const Tensor& cache, PageTable table, AttentionOptions options,
             const Attended& result)
    : options_(std::move(options)), table_(std::move(table)), cache_(cache) {
  require(q.dtype() == bf16 || q.dtype() == f16 || q.dtype() == f32, "q must be bf16, f16 or f32");
  require(cache.dtype() == q.dtype(), "q and the cache must have one type");
  require(cache.dim(1) > 0 && q.dim(1) % maximum(cache.dim(1), 1) == 0,
          "the head count of the cache must divide that of q");
  require(cache.dim(3) == q.dim(3), "the head sizes of q and the cache differ");
  require(table_.sequences() == q.dim(0), table_.has_holes()
                                              ? "indices must have a row for each token"
                                              : "page_table must have a row for each batch entry");
  options_.causal = options_.align_end = true;
  options_ = resolved(options_, q.dim(1), specialize(q.dim(3)));
  tokens_ = q.dim(2);
  q_ = by_rows(q);
  result_.out = by_rows(result.out);
  if (result.lse) result_.lse = by_rows(*result.lse);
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
  const Value length = table_.length_of(own_batch());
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
  split_.emplace(result_, count_shares(table_.room()),
                 SoftmaxOptions{log2_scale(options_), q_.dtype()});
  launch({.grid = {cdiv(q_.dim(2), tiles.rows), q_.dim(1) * split_->shares(), q_.dim(0)},
          .occupancy = tiles.occupancy,
          .dependent = true},
         [&] {
           start_next_launch();
           wait_for_previous_launch();
           body(own_share());
         });
  split_->join(q_.dim(0), [&](const Value& batch) {
    // Chosen keys may be listed by a launch of this call.
    if (table_.has_holes()) wait_for_previous_launch();
    const Scoring scoring{options_, {batch, batch, 0, tokens_, 0, table_.length_of(batch)}, {}};
    const Value begin = scoring.visible(0).begin;
    table_.check_sequence(batch, begin.defined() ? begin : 0);
  });
}

Tensor Paged::queries(int64_t width) const {
  return q_.tile({tiles_.rows, width}, {own_batch(), block(1) % q_.dim(1), block(), 0});
}

Paged::Fetch Paged::look_up(const Share& share, const Value& tile) const {
  const int64_t run = gathers() ? tiles_.keys : std::gcd(table_.page_size(), tiles_.keys);
  Values keys, pages;
  for (int64_t row = 0; row < tiles_.keys; row += run) {
    keys.push_back(tile * tiles_.keys + (gathers() ? arange(run) : row));
    pages.push_back(
        table_.pages_of(own_batch(), keys.back(), keys.back() < share.scoring.sequence.keys));
  }
  return [=, this](const Tensor& cache, const Value& column, const Tensor& to) {
    const Value head = block(1) % q_.dim(1);
    const int64_t width = specialize(to.dim(1));
    for (int64_t i = 0; i < std::ssize(keys); ++i)
      copy(gathers()
               ? table_.rows_of(cache, head, pages[i], keys[i], column, width)
               : cache.window({run, width}, {pages[i], head, keys[i] % table_.page_size(), column}),
           to.window({run, width}, {i * run, 0}),
           {.cache = table_.has_holes() ? Cache::standard : Cache::streaming});
  };
}

std::function<Value(const Value&)> Paged::masking(const Share& share, const Value& tile) const {
  const Value first = tile * tiles_.keys, key = first + iota({1, tiles_.keys}, 1);
  const Value pages = table_.has_holes() ? table_.row_of(own_batch(), first, tiles_.keys) : Value();
  return [=, this, &share](const Value& products) {
    const auto [scoring, token] = own_rows(share);
    const Value at_edge = tile >= share.end || scoring.misses_any(0, tokens_, first, tiles_.keys);
    // A tile past the share's end is nobody's.
    const Value seer = where(tile < share.end, token, -scoring.sequence.keys - 1);
    const Value logits = scoring.masked(scoring.logits(products, token, key), seer, key, at_edge);
    return pages.defined() ? where(pages >= 0, logits, -infinity) : logits;
  };
}

void Paged::clear_unused(const Share& share, const Value& tile,
                         const std::vector<Tensor>& values) const {
  if (table_.has_holes()) return;  // What is not a key has been read as zeros.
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
    const Tensor to = result_.out.window(out.shape(), {own_batch(), head, row, column});
    store(staging.value_or(to), cast(result, to.dtype()), {.allow_tma = false});
    if (staging) copy(*staging, to);
    if (result_.lse)
      store(result_.lse->expand_dims(-1).window({tiles_.rows, 1}, {own_batch(), head, row, 0}),
            softmax.log_sum_exp(), {.mask = column == 0});
  }
  for (auto _ : otherwise())
    split_->store_share(
        {own_batch(), head, share, row, column},
        staging ? arrange(result, TiledMma{"wgmma.m64n8k16.bf16"}.c(out.shape())) : result,
        softmax);
}

}  // namespace kiln::kernels::detail
