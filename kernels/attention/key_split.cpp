#include "kernels/attention/key_split.h"

#include <bit>
#include <numbers>

#include "dsl/launch_early.h"

namespace kiln::kernels::detail {

Value KeySplit::count_shares(const Value& blocks, const Value& rows, const Value& keys,
                             const Value& places, const Value& least_waves) {
  constexpr int64_t least_keys = 128;
  const Value count = maximum(blocks, 1), most = clamp(keys / least_keys, 1, most_shares);
  const auto filling = [&](const Value& waves) { return clamp(places * waves / count, 1, most); };
  // In keys: starting a block takes as long as 128, the join as 256, and each of its rows and
  // shares as 4.
  const auto duration = [&](const Value& shares) {
    const Value each = cast(keys / shares, i64) + 128 + where(shares > 1, 4 * rows, 0);
    return cdiv(count * shares, places) * each + where(shares > 1, 256 + 4 * shares, 0);
  };
  Value best = where(least_waves > 1, filling(least_waves), 1);
  for (int waves = 1; waves <= 8; ++waves) {
    const Value other = filling(maximum(waves, least_waves));
    best = where(duration(other) < duration(best), other, best);
  }
  return cast(best, index_type());
}

TileRange KeySplit::share_of(const TileRange& tiles, const Value& share, const Value& shares) {
  const Value each = cdiv(maximum(tiles.end - tiles.begin, 0), shares);
  const Value first = minimum(tiles.begin + share * each, tiles.end);
  return {first, minimum(first + each, tiles.end)};
}

KeySplit::KeySplit(Attended result, const Value& shares, SoftmaxOptions softmax)
    : result_(std::move(result)), shares_(shares), softmax_(softmax) {
  const Tensor& out = result_.out;
  const Value batch = where(shares > 1, out.dim(0), 0);
  partial_out_ = workspace({batch, out.dim(1), shares, out.dim(2), specialize(out.dim(3))}, f32);
  partial_softmax_ = workspace({batch, out.dim(1), shares, out.dim(2), 2}, f32);
}

void KeySplit::store_share(const Values& at, const Value& result,
                           const OnlineSoftmax& softmax) const {
  store(partial_out_.window(result.shape(), at), result, {.allow_tma = false});
  for (int field = 0; const Value& value : {softmax.level(), softmax.total()})
    store(partial_softmax_.window({result.dim(0), 1}, {at[0], at[1], at[2], at[3], field++}), value,
          {.mask = at[4] == 0});
}

void KeySplit::join(const Value& extra_blocks,
                    const std::function<void(const Value&)>& extra) const {
  const Tensor& out = result_.out;
  const auto width = static_cast<int64_t>(std::bit_ceil<uint64_t>(specialize(out.dim(3))));
  // Few rows have many shares, which a block then loads at once.
  const int64_t lines = std::clamp<int64_t>(2048 / width, 4, 32);
  const int64_t rows = choose(out.dim(2) > 16) ? lines / 2 : 1;
  const Value tiles = cdiv(out.dim(2), rows), heads = out.dim(1);
  const Value blocks = extra_blocks + partial_out_.dim(0) * heads * tiles;
  launch({.grid = blocks, .warps = 4, .stages = 1, .dependent = true}, [&] {
    const Value i = block() - extra_blocks;
    if (extra)
      for (auto _ : when(i < 0)) extra(block());
    wait_for_previous_launch();
    start_next_launch();
    for (auto _ : when(i >= 0)) {
      const Value b = i / tiles / heads, h = i / tiles % heads, index = i % tiles;
      const auto [joined, lse] = join_rows(partial_out_[b][h], partial_softmax_[b][h], index,
                                           {rows, lines / rows, width}, softmax_);
      store(out.tile({rows, width}, {b, h, index, 0}), cast(joined, out.dtype()));
      if (result_.lse) store(result_.lse->tile({rows}, {b, h, index}), lse);
    }
  });
}

// Weights are divided before they are used, which gives a lone share exactly 1, and so the bits of
// a call with no split.
std::pair<Value, Value> KeySplit::join_rows(const Tensor& partial, const Tensor& softmaxes,
                                            const Value& index, const Shape& tile,
                                            const SoftmaxOptions& options) {
  const int64_t rows = tile[0];
  const Shape column{rows, tile[1], 1};
  const auto divisor = [](const Value& total) { return where(total == 0, 1, total); };
  Var outs = zeros(tile, f32), totals = zeros(column, f32);
  Var tops = full(column, OnlineSoftmax::lowest_level, f32);
  for (Value i : range(cdiv(partial.dim(0), tile[1]))) {
    const auto part = [&](const Tensor& x, const Shape& shape, int field) {
      return x.permute({1, 0, 2}).tile(shape, {index, i, field});
    };
    const Value level = load(part(softmaxes, column, 0), {.padding = OnlineSoftmax::lowest_level});
    const Value higher = maximum(tops, level), old = totals * exp2(tops - higher, fast);
    const Value weight = load(part(softmaxes, column, 1)) * exp2(level - higher, fast);
    tops = higher, totals = add(old, weight, {});
    outs =
        outs * (old / divisor(totals)) + load(part(partial, tile, 0)) * (weight / divisor(totals));
  }
  const Value top = max(tops, 1, keep_dims), weights = multiply(totals, exp2(tops - top, fast), {});
  const Value total = sum(weights, 1, keep_dims);
  const Value lse = (log2(total, fast) + LogitScale(options).from_level(top)) * std::numbers::ln2;
  return {sum(outs * (weights / divisor(total)), 1), reshape(lse, {rows})};
}

}  // namespace kiln::kernels::detail
