// The forward pass as a tile-level loop, for every target, type and stride. The compiler makes the
// schedule. Where queries are few, the heads that share their keys share a tile of rows too, and
// the keys are split among blocks.

#include <bit>

#include "dsl/launch_early.h"
#include "kernels/attention/key_split.h"
#include "kernels/attention/row_tile.h"

namespace kiln::kernels::detail {
namespace {

/// Packing saves the rows of a partly empty last tile, which matter little in a longer sequence.
constexpr int most_packed_queries = 512;

struct Tiles {
  int64_t rows, keys;
  int64_t columns;  ///< Of the result. A wider one takes several blocks, which repeat the scores.
  int warps = 4, occupancy = 0, stages = 0;
};

Tiles choose_tiles(const Problem& p, const Value& rows, bool packs) {
  const DType type = p.q.dtype();
  const int64_t size = std::max(p.key_size + p.more_size, p.value_size);
  const int64_t columns = p.value_size > 256 ? cdiv(p.value_size, 64) * 32 : p.value_size;
  const bool is_small_card = target().shared_bytes < 128 * 1024;
  if (p.suits_warpgroups() && type != e4m3) {
    // Other calls with so many rows have the schedule with roles.
    if (p.needs_tiles() && size <= 256 && choose(rows > 64))
      return {128, tunable("keys", {32, 64, 128}, size + p.value_size > 320 ? 64 : 128), columns,
              8};
    const int64_t keys = tunable("keys", {32, 64, 128}, size > 256 ? 32 : size > 64 ? 64 : 128);
    const int occupancy = size <= 128 && size * keys <= 128 * 64 ? 2 : 1;
    return {64, keys, columns, 4, occupancy};
  }
  // Tensor memory holds the scores, weights and sums of 128 rows for each of two warpgroups.
  if (p.suits_tensor_memory() && size <= 256 && choose(rows > 64))
    return {size <= 128 && !p.options.blocks && choose(rows > 128) ? 256 : 128, 64, columns, 8};
  if (size > 256) return {.rows = 16, .keys = 16, .columns = columns, .stages = 1};
  if (type == f32) return {32, size <= 128 ? 32 : 16, columns};
  // fp8 weights and values are reordered through shared memory, which small cards are short of.
  const int stages = type == e4m3 && is_small_card ? 2 : 0;
  // Other rows pass through registers, which fewer warps leave more of.
  const bool aligned = has_aligned_rows({p.q, p.k, p.v});
  if (size <= 128 && aligned && choose(rows > 64)) return {128, 64, columns, 8, 0, stages};
  if (type == e4m3) return {size > 128 ? 32 : 64, 32, columns, 4, 0, stages};
  return {size > 192 && packs ? 32 : 64, 32, columns};
}

/// A checked call as blocks see it. With heads packed, row r is query r / group of head r % group.
struct Rows {
  explicit Rows(const Problem& p)
      // An author's `keys` and `blocks` may differ from head to head.
      : packs(!p.is_packed() && !p.options.keys && !p.needs_tiles() &&
              choose(p.q.dim(1) > p.k.dim(1) && p.q.dim(2) <= most_packed_queries)),
        group(packs ? p.q.dim(1) / p.k.dim(1) : 1) {}

  Tensor of(const Tensor& x) const {
    if (!packs) return x;
    std::vector<int> order{0, 1, 3, 2, 4};
    order.resize(x.rank() + 1);
    return x.unflatten(1, {x.dim(1) / group, group}).permute(order).flatten(2, 3);
  }

  bool packs;
  Value group;
};

std::optional<KeySplit> choose_split(const Problem& p, const Attended& result, const Tiles& t) {
  if (p.is_packed() || (p.needs_tiles() && t.rows > 64)) return {};
  const Tensor& out = result.out;
  const Value blocks =
      p.planned_batch() * out.dim(1) * cdiv(out.dim(2), t.rows) * cdiv(p.value_size, t.columns);
  // With a split, two warpgroups could not take a tile's rows apart.
  const int waves = t.rows > 128 ? 1 : 4;
  if (!choose(blocks < waves * target().sms && p.k.dim(2) > 256)) return {};
  const int64_t tuned = tunable("shares", {1, 2, 4, 8, 16, 32, 64}, 0);
  // Where keys are read only once, one block on each SM takes all the bandwidth that it has.
  const Value places = sm_count() * where(out.dim(2) > t.rows, std::max(t.occupancy, 1), 1);
  const Value shares = tuned ? Value(tuned)
                             : KeySplit::count_shares(blocks, minimum(out.dim(2), t.rows),
                                                      p.most_keys_seen(), places);
  return KeySplit(result, shares, {log2_scale(p.options), p.q.dtype()});
}

}  // namespace

// Each schedule takes a fixed time, and then that of its longest block or of its rounds of blocks.
// A block has a start, and a step for each 128 keys. The constants are nanoseconds on an H200.
bool is_faster_by_tiles(const Problem& p) {
  if (p.is_packed() || p.q.dtype() == e4m3) return false;
  const int64_t size = std::bit_ceil<uint64_t>(std::max({p.key_size, p.value_size, int64_t{64}}));
  const Value queries = cast(p.q.dim(2), i64), heads = cast(p.planned_batch() * p.q.dim(1), i64);
  const Value keys = p.most_keys_seen(), group = maximum(p.q.dim(1) / maximum(p.k.dim(1), 1), 1);
  const Value mean_keys = p.options.reach_right && !p.options.reach_left
                              ? keys - minimum(queries, keys) / 2 + 32
                              : keys;
  const auto duration = [&](const Value& blocks, const Value& shares, int places, int64_t step,
                            int start) {
    const auto block_time = [&](const Value& seen) {
      return cast(seen, i64) / shares * step / 128 + start;
    };
    const Value rounds =
        p.hides_keys() ? blocks * shares * 11 / places : cdiv(blocks * shares, places) * 10;
    return maximum(block_time(keys), rounds * block_time(mean_keys) / 10);
  };
  const Value by_roles =
      5700 + duration(heads * cdiv(queries, 128), 1, target().sms, 700 + size * 75 / 16, 1000);
  const int places = target().sms * (size <= 128 ? 2 : 1);
  const Value blocks = where(queries <= most_packed_queries,
                             heads / group * cdiv(queries * group, 64), heads * cdiv(queries, 64));
  const Value shares = KeySplit::count_shares(blocks, 64, keys, places);
  const Value by_tiles = (size == 64 ? 1500 + duration(blocks, shares, places, 1200, 1500)
                                     : 2500 + duration(blocks, shares, places, 1900, 2200)) +
                         where(shares > 1, 2500, 0);
  return choose(queries <= 64 || by_tiles < by_roles);
}

void attend_by_tiles(const Problem& p, const Attended& given) {
  const Rows rows(p);
  const Tensor q = rows.of(p.q);
  Attended result{rows.of(given.out)};
  if (given.lse) result.lse = rows.of(*given.lse);
  const Tiles t = choose_tiles(p, p.is_packed() ? Value(128) : q.dim(2), rows.packs);
  const std::optional<KeySplit> split = choose_split(p, result, t);
  const int64_t m = t.rows, n = t.keys, bands = cdiv(p.value_size, t.columns);
  const Value shares = split ? split->shares() : 1, tiles = p.tile_count(q, m);
  // With all of a key head's rows in one tile, nothing reads a key again.
  const bool reads_once = !p.is_packed() && choose(q.dim(1) == p.k.dim(1) && q.dim(2) <= m);
  const Cache cache = reads_once ? Cache::streaming : Cache::standard;
  const Grid grid{tiles * bands, q.dim(1) * shares, q.dim(0)};
  const BlockLists lists(p, false);
  const bool by_warpgroups = p.suits_warpgroups() || p.suits_tensor_memory();
  // Long launches are left for the compiler to make persistent.
  const bool is_long = by_warpgroups && m > 64;
  const auto body = [&] {
    const Value head = block(1) / shares, share = block(1) % shares;
    const Value column = block() % bands * t.columns;
    const auto [index, top] =
        p.locate(p.options.query_starts, block(2), tiles - 1 - block() / bands, m);
    const RowTile tile(top, m, rows.group);
    const Scoring scoring{p.options, p.sequence(index),
                          rows.packs ? head * rows.group + tile.row % rows.group : head};
    const Sequence& at = scoring.sequence;
    const auto own = [&](const Tensor& x, int64_t width, const Value& left) {
      return p.queries_of(x, at, head, top, {m, width}, left);
    };
    const auto fetch = [&](const Tensor& x, int64_t width, const Value& j, const Value& left) {
      return load(p.keys_of(x, at, rows.packs ? head : p.key_head(head), j * n, {n, width}, left),
                  {.cache = cache});
    };
    const Value queries = load(own(q, p.key_size, 0));
    const Value more = p.more_size ? load(own(p.more_q, p.more_size, 0)) : Value();
    OnlineSoftmax softmax(
        m, {log2_scale(p.options), q.dtype(), by_warpgroups ? 4 : 1, /*tight=*/p.needs_tiles()});
    if (p.options.sinks) softmax.restart(where(share == 0, scoring.sink(), -infinity));
    const auto products = [&](const Value& j) {
      const Value most = mma(queries, transpose(fetch(p.k, p.key_size, j, 0)));
      if (!more.defined()) return most;
      const Value own_head = where(p.more_k.dim(1) == 1, 0, p.key_head(head));
      const Tensor keys = p.keys_of(p.more_k, at, own_head, j * n, {n, p.more_size});
      return mma(more, keys.transpose(), most);
    };
    const auto values = [&](const Value& j) { return fetch(p.v, t.columns, j, column); };
    Walk walk = lists.walk(scoring, top, n, scoring.key_tiles(tile.first, tile.count, n));
    const auto [begin, end] = split ? KeySplit::share_of(walk.steps, share, shares) : walk.steps;
    walk.steps = {begin, where(tile.first < at.queries, end, begin)};
    const Value sums =
        tile.attend(scoring, walk, {products, values, n, t.columns}, softmax, {is_long});
    const Value out = sums * softmax.normaliser();
    for (auto _ : when(shares == 1)) {
      store(own(result.out, t.columns, column), cast(out, result.out.dtype()));
      if (result.lse)
        store(own(result.lse->expand_dims(-1), 1, 0), softmax.log_sum_exp(), {.mask = column == 0});
    }
    if (split)
      for (auto _ : otherwise())
        split->store_share({block(2), head, share, top, column}, out, softmax);
  };
  const LaunchOptions options{grid, t.warps, 1, t.occupancy, t.stages};
  is_long ? launch(options, body) : launch_early(options, body);
  if (split) split->join();
}

}  // namespace kiln::kernels::detail
