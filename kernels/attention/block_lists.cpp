#include "kernels/attention/block_lists.h"

#include "dsl/launch_early.h"
#include "kernels/common.h"

namespace kiln::kernels::detail {

BlockLists::BlockLists(const Problem& p, bool by_keys) : options_(p.options), by_keys_(by_keys) {
  require(options_.blocks || !(options_.patterns || options_.mask), "a mask needs its blocks");
  if (!options_.blocks) return;
  const Tensor& given = *options_.blocks;
  const char* rule =
      p.is_packed()
          ? "blocks must be integers, [sequences or 1, heads or 1, queries / 128, keys / 128]"
          : "blocks must be integers, [batch or 1, heads or 1, queries / 128, keys / 128], rounded "
            "up";
  require(given.rank() == 4 && (is_integer(given.dtype()) || given.dtype() == boolean), rule);
  require(given.dim(0) == 1 || given.dim(0) == p.sequence_count(), rule);
  require(given.dim(1) == 1 || given.dim(1) == p.q.dim(1), rule);
  if (!p.is_packed())
    require(given.dim(2) == cdiv(p.q.dim(2), side) && given.dim(3) == cdiv(p.k.dim(2), side), rule);
  if (const auto& patterns = options_.patterns) {
    require(patterns->rank() == 3 && patterns->dtype() == boolean, "patterns must be bools");
    require_shape(*patterns, {patterns->dim(0), side, side}, "patterns must be [count, 128, 128]");
    bits_ = workspace({patterns->dim(0), side, side / 32}, u32);
  }

  const Tensor kinds = by_keys ? given.transpose() : given;
  // A list ends with its sequence, so packed ones share none. A first row always checks the
  // lengths.
  lengths_ = workspace({p.is_packed() ? p.sequence_count() : kinds.dim(0), kinds.dim(1),
                        maximum(kinds.dim(2), p.is_packed() ? 1 : 0)},
                       index_type());
  lists_ =
      workspace({lengths_.dim(0), kinds.dim(1), lengths_.dim(2), kinds.dim(3), 2}, index_type());
  const Value rows = lengths_.numel();
  launch_early({.grid = rows + (bits_.defined() ? bits_.dim(0) : 0), .warps = 8}, [&] {
    for (auto _ : when(block() < rows)) list_row(p, kinds, block());
    if (bits_.defined())
      for (auto _ : otherwise()) pack_pattern(block() - rows);
  });
}

void BlockLists::list_row(const Problem& p, const Tensor& kinds, const Value& number) const {
  constexpr int64_t width = 256;
  const Value row = number % lengths_.dim(2), head = number / lengths_.dim(2) % lengths_.dim(1);
  const Sequence at = p.sequence(number / lengths_.dim(2) / lengths_.dim(1));
  if (p.is_packed())
    check(cdiv(at.queries, side) <= options_.blocks->dim(2) &&
              cdiv(at.keys, side) <= options_.blocks->dim(3),
          "blocks are too few for sequence {}, of {} queries and {} keys",
          {at.index, at.queries, at.keys});
  const Value height = by_keys_ ? at.keys : at.queries;
  const Value length = where(row * side < height, by_keys_ ? at.queries : at.keys, 0);
  const Tensor own = kinds[where(kinds.dim(0) == 1, 0, at.index)][head][row];
  const Value most = options_.patterns ? bits_.dim(0) + 1 : options_.mask ? 2 : 1;
  Var count = 0, covered = 0;
  for (Value i : range(cdiv(length, width * side))) {
    const Value column = i * width + arange(width);
    const Value kind =
        cast(load(own.tile({width}, {i}), {.mask = column < cdiv(length, side)}), i64);
    check(kind >= 0 && kind <= most, "blocks holds {}, but its patterns allow 0 to {}",
          {kind, most});
    const Value is_listed = kind != 0, place = count + cumsum(cast(is_listed, i32), 0) - 1;
    for (int field = 0; const Value& value : {column, kind})
      scatter(lists_[at.index][head][row], {place, field++}, cast(value, index_type()),
              {.mask = is_listed});
    count += sum(is_listed);
    covered += sum(where(is_listed, minimum(length - column * side, side), 0));
  }
  store(lengths_[at.index][head][row], covered);
}

void BlockLists::pack_pattern(const Value& number) const {
  const Tensor pattern = (by_keys_ ? options_.patterns->transpose() : *options_.patterns)[number];
  for (Value word : range(side / 32)) {
    const Value bits = cast(load(pattern.tile({side, 32}, {0, word})), u32);
    store(bits_.tile({side, 1}, {number, 0, word}),
          sum(bits << cast(iota({1, 32}, 1), u32), 1, keep_dims));
  }
}

Value BlockLists::is_seen(const Scoring& scoring, const Value& kind, const Value& rows,
                          const Value& first, int64_t width) const {
  if (!bits_.defined()) {
    const Value columns = first + iota({1, width}, 1);
    return options_.mask(by_keys_ ? scoring.place(columns, rows) : scoring.place(rows, columns));
  }
  const int64_t run = std::min<int64_t>(width, 32);
  const Value bit = cast(iota({1, run}, 1) + (run < 32 ? first % 32 : 0), u32);
  Values parts;
  for (int64_t word = 0; word < width / run; ++word)
    parts.push_back(
        gather(bits_, {kind - 2, rows % side, first % side / 32 + word}, {.check_bounds = false}) &
        cast(1, u32) << bit);
  return concatenate(parts, 1) != 0;
}

Walk BlockLists::walk(const Scoring& scoring, const Value& first_row, int64_t width,
                      const TileRange& otherwise) const {
  Walk walk{otherwise};
  if (!options_.blocks) return walk;
  const auto own = [&](const Tensor& x) {
    return x[where(x.dim(0) == 1, 0, scoring.sequence.index)][where(x.dim(1) == 1, 0, scoring.head)]
            [first_row / side];
  };
  const int64_t each = side / width;
  const auto field = [each, list = own(lists_)](const Value& step, int which) {
    return load(list[step / each][which], {.check_bounds = false});
  };
  walk.steps = {0, cdiv(load(own(lengths_)), width)};
  walk.tile = [=](const Value& step) { return field(step, 0) * each + step % each; };
  if (!options_.patterns && !options_.mask) return walk;
  walk.masked = [=, this, tile = walk.tile](const Value& logits, const Value& step,
                                            const Value& rows) {
    const Value kind = field(step, 1);
    Var result = logits;
    for (auto _ : when(kind > 1))
      result = where(is_seen(scoring, kind, rows, tile(step) * width, width), logits, -infinity);
    return Value(result);
  };
  return walk;
}

}  // namespace kiln::kernels::detail
