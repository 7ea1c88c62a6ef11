#include "kernels/attention/jobs.h"

#include "dsl/launch_early.h"
#include "kernels/attention/key_split.h"
#include "kernels/common.h"

namespace kiln::kernels::detail {
namespace {

constexpr int64_t fields = 8;
/// A shorter share would cost more to start and to join than it saves.
constexpr int least_keys = 256, usual_keys = 768;

}  // namespace

Jobs::Jobs(const AttentionOptions& options, const PageTable& table, const Tensor& starts,
           const Value& tokens, const Value& heads, const Value& group, int64_t rows,
           const Value& places)
    : options_(options),
      table_(table),
      starts_(starts),
      tokens_(tokens),
      group_(group),
      rows_(rows) {
  const Value tiles = tokens * group / rows + table.sequences();
  are_few_ = !batch_invariant() && choose(tiles * heads * 6 <= places);
  budget_ = batch_invariant() ? Value(0)
            : are_few_ ? places / heads
                       : cdiv(tunable("waves", {1, 2, 4}, rows > 64 ? 2 : 4) * places, heads);
  // Shares that are rounded to the nearest can exceed the budget, by at most a third.
  jobs_ = workspace({tiles + budget_, fields}, index_type());
  parts_ = workspace({budget_ + cdiv(budget_, 3), fields}, index_type());
  launch_early({.grid = 1 + table.sequences(), .warps = 8, .stages = 1},
               [&] { plan(sequence(block())); });
}

void Jobs::check() const {
  check_offsets(starts_, "query_starts", tokens_);
  for (Value index : range(block(), table_.sequences(), block_count())) {
    const Sequence at = sequence(index);
    const Value begin = Scoring{options_, at, {}}.visible(0).begin;
    table_.check_sequence(index, where(at.queries == 0, table_.room() + table_.page_size(),
                                       begin.defined() ? begin : 0));
  }
}

Sequence Jobs::sequence(const Value& index) const {
  const auto start = [&](const Value& i) {
    return cast(clamp(gather(starts_, {i}), 0, tokens_), index_type());
  };
  const Value first = start(index), queries = maximum(start(index + 1) - first, 0);
  return {index, index, first, queries, 0, table_.length_of(index)};
}

// Each block looks at all sequences, which is quicker than waiting for one that does so alone.
void Jobs::plan(const Sequence& own) const {
  constexpr int64_t width = 256, run = 32;
  const auto tiles_of = [&](const Sequence& s) { return cdiv(s.queries * group_, rows_); };
  const auto keys_of = [&](const Sequence& s) {
    return options_.reach_left ? minimum(s.keys, cast(*options_.reach_left, i64) + rows_) : s.keys;
  };
  Var total = cast(0, i64), all_tiles = 0;
  for (Value first : range(0, table_.sequences(), width)) {
    const Sequence s = sequence(first + arange(width));
    total += sum(cast(tiles_of(s), i64) * keys_of(s));
    if (are_few_) all_tiles += sum(tiles_of(s));
  }
  // Many jobs even out the last wave, but short ones pay more for starting and joining. For one
  // wave, shares are rounded up, and the budget leaves room for that.
  const Value even = cdiv(total, maximum(budget_ - all_tiles, 1));
  const Value longest =
      maximum(even, are_few_ ? least_keys : clamp(2 * even, least_keys, usual_keys));
  const auto shares_of = [&](const Sequence& s) {
    const Value wanted = minimum((keys_of(s) + (are_few_ ? longest - 1 : longest / 2)) / longest,
                                 budget_ / maximum(tiles_of(s), 1));
    return cast(clamp(wanted, 1, KeySplit::most_shares), index_type());
  };

  Var jobs = 0, parts = 0;
  for (Value first : range(0, own.index, width)) {
    const Sequence s = sequence(first + arange(width));
    const Value shares = shares_of(s), count = where(s.index < own.index, tiles_of(s) * shares, 0);
    jobs += sum(count), parts += sum(where(shares > 1, count, 0));
  }

  // The block after the last sequence's clears what is left over.
  const Value is_last = own.index == table_.sequences(), tiles = tiles_of(own),
              shares = shares_of(own);
  const auto write = [&](const Tensor& table, const Value& first, const Value& count) {
    const Tensor place = table.slice(0, first, where(is_last, table.dim(0) - first, count));
    for (Value begin : range(0, place.dim(0), run)) {
      const Value i = begin + iota({run, 1}, 0);
      // A sequence's last rows see the most keys, and go first.
      const Values record{
          own.index,  own.first_query, own.queries, own.keys, (tiles - 1 - i / shares) * rows_,
          i % shares, shares,          parts + i};
      Value all = cast(0, index_type());
      for (int f = 0; f < fields; ++f)
        all = where(iota({1, fields}, 1) == f && !is_last, record[f], all);
      store(place.window({run, fields}, {begin, 0}), all);
    }
  };
  write(jobs_, jobs, tiles * shares);
  write(parts_, parts, where(shares > 1, tiles * shares, 0));
}

Job Jobs::read(const Tensor& record) {
  const auto field = [&](int f) { return load(record[f], {.check_bounds = false}); };
  return {{field(0), field(0), field(1), field(2), 0, field(3)},
          field(4),
          field(5),
          field(6),
          field(7)};
}

}  // namespace kiln::kernels::detail
