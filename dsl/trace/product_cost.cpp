// The cost model of products, which ranks the tilings of dense, scaled, sparse and grouped ones,
// and of convolutions. Its arithmetic is the host's, since the sizes are known only at the call.

#include "dsl/trace/product_cost.h"

#include "compiler/targets/rates.h"
#include "dsl/batch_invariance.h"
#include "dsl/cluster_sum.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/trace/formula.h"

namespace kiln::detail {
namespace {

using Term = detail::Formula::Term;

constexpr int most_stages = 10;

Term percent_of(Term a, int percent) { return percent == 100 ? a : a * percent / 100; }

/// Two blocks that share their right operand in tensor memory's products each hold half of it.
int blocks_in_product(const Tiling& t) {
  return target().tensor_memory && t.blocks_along(ClusterAxis::m) == 2 ? 2 : 1;
}

constexpr int64_t narrowest_fit = 32;

/// The least width with which the tiles take no more waves than they must.
template <class Number>
Number fitted_width(const TilingChoice& choice, const Number& n) {
  const Tiling& t = choice.tiling;
  const int64_t rows =
      std::max<int64_t>(1, cdiv(choice.few_rows, t.m * t.blocks_along(ClusterAxis::m)));
  const int64_t wave =
      std::max<int64_t>(1, typical_clusters(t.cluster) / rows) * t.blocks_along(ClusterAxis::n);
  const Number waves = maximum(cdiv(n, wave * t.n), 1);
  return maximum(cdiv(n, waves * (wave * choice.fitted_by)),
                 cdiv(narrowest_fit, choice.fitted_by)) *
         choice.fitted_by;
}

/// Roughly the cycles until a product's last tile is stored. The constants are fitted to the times
/// of some 250 tilings on an H100 and an H200, for 800 random sizes. It is off by about 6%, and
/// the tilings' margins make up for part of that.
class CostModel {
 public:
  /// The formula's inputs are the batches, M, N, K and the groups.
  CostModel(const Workload& load, Formula& formula)
      : load_(load),
        rates_(rates_of(target())),
        line_(line_bytes / size_of(load.input)),
        operands_{load.a, load.b},
        batches_(formula.input(0)),
        groups_(formula.input(4)),
        lines_(cdiv(formula.input(3), line_)),
        sizes_{formula.input(1), formula.input(2)} {
    const Term k = formula.input(3), each = batches_ * size_of(load.input);
    // Rows that straddle L2's lines take twice the requests.
    for (const int side : {0, 1})
      requests_[side] = where((operands_[side].along_k ? k : sizes_[side]) % line_, 2, 1);
    const Term b = percent_of(each * sizes_[1] * k * maximum(groups_, 1), load.b.bytes);
    const Term all = each * sizes_[0] * (percent_of(k, load.a.bytes) / load.taps + sizes_[1]) + b;
    // Blocks that read the same part of `b` do not all find it in L2.
    const int64_t rate = int64_t{rates_.memory_bytes} * target().sms;
    memory_ = {all / rate, (all + b / 5) / rate};
    b_overflows_l2_ = b > (int64_t{24} << 20);
  }

  Term of(const TilingChoice& choice) {
    const Tiling& t = choice.tiling;
    is_fitted_ = choice.fitted_by > 0;
    n_ = is_fitted_ ? fitted_width(choice, sizes_[1]) : t.n;
    stages_ = minimum(count_stages(t, load_) * (t.m + t.n) / (n_ + t.m), most_stages);
    // A tile's rows and columns run along these axes of the result.
    const int down = t.transposed, across = !t.transposed;
    const int high = t.blocks_along(ClusterAxis::m), wide = t.blocks_along(ClusterAxis::n);
    const std::array counts{cdiv(sizes_[down], t.m * high), cdiv(sizes_[across], n_ * wide)};
    const Term tiles = batches_ * (counts[down] + groups_ / 2) * counts[across];
    const auto weighed = [&](int Workload::Side::* percent) {
      return percent_of(rows(down, t.m), operands_[down].*percent) / wide +
             percent_of(is_fitted_ ? n_ * requests_[across] : rows(across, t.n),
                        operands_[across].*percent) /
                 high;
    };
    const Term requests = weighed(&Workload::Side::bytes);
    const bool is_plain = load_.a.time == load_.a.bytes && load_.b.time == load_.b.bytes;
    const Term fetching = (is_plain ? requests : weighed(&Workload::Side::time)) * 16 / 10;
    // The card is limited by power, so data costs time even while it is hidden.
    const Term step = maximum(shortest_step(t), fetching) + (n_ + t.m) / 8;
    const Term busy = busy_for(t, tiles, step);
    const Term l2 = tiles * lines_ * requests / (100 / (high * wide));
    Term dram = where(counts[down] > 1, memory_[1] + rereading_of(t, tiles), memory_[0]) +
                tail_of(t, tiles, requests);
    if (!t.split && t.n > 16) dram = maximum(dram, streaming_of(t, tiles));
    // Neither wholly hides the other.
    const Term fetch = maximum(l2, dram) + minimum(l2, dram) / 6;
    const Term total =
        maximum(busy, fetch) + minimum(busy, fetch) * 3 / 8 + padding_of(t) + paid_once(t);
    // These fill one wave. In more, they draw so much power that the card slows down.
    const bool fills_a_wave = wide > 1 || (t.split && t.copies == 1 && t.m * t.n <= 128 * 128 &&
                                           target().wgmma && is_narrow(load_.input));
    return fills_a_wave ? where(tiles > typical_clusters(t.cluster), total * 2, total) : total;
  }

 private:
  Term store_of(const Tiling& t) const {
    return 120 + t.m * n_ / t.blocks_along(ClusterAxis::k) / 20;
  }

  /// Blocks whose threads work on an operand hide each other's waits, if they share an SM.
  bool unpacks_beside_others(const Tiling& t) const {
    return t.occupancy > 1 && load_.b.time > load_.b.bytes;
  }

  Term paid_once(const Tiling& t) const {
    const bool multicasts = t.cluster > 1 && t.cluster_axis != ClusterAxis::k;
    return rates_.launch_latency + (t.copies > 1 ? store_of(t) * 3 / 4 : 0) +
           (multicasts ? 520 : 0) + (t.split ? 2400 + t.m * t.n * 9 / 16 : 0);
  }

  /// Stream-K's blocks start at different steps, so each reads a large `b` from memory for itself.
  Term rereading_of(const Tiling& t, Term tiles) {
    if (!t.split || t.transposed) return 0;
    const int64_t units = typical_clusters(t.cluster);
    const Term rest = tiles % units;
    const Term bytes =
        percent_of(rest * lines_ * minimum(sizes_[1], t.n) * line_bytes, load_.b.bytes);
    return where(rest > units / 2,
                 b_overflows_l2_ * bytes / (int64_t{rates_.memory_bytes} * target().sms), 0);
  }

  /// An SM can draw only about half as much again as its share of the memory's bandwidth, so few
  /// blocks fall short of it. The parts of a short K are over before that shows.
  Term streaming_of(const Tiling& t, Term tiles) const {
    const Term time = memory_[0] * (target().sms * 2 / 3) / maximum(tiles * t.cluster, 1);
    const int parts = t.blocks_along(ClusterAxis::k);
    return parts > 1 ? where(lines_ > int64_t{96} * parts, time, 0) : time;
  }

  /// SMs share the memory evenly, so those with one more block finish theirs alone.
  Term tail_of(const Tiling& t, Term tiles, Term requests) const {
    if (t.split || unpacks_beside_others(t)) return 0;
    const int64_t sms = target().sms;
    const Term blocks = tiles * t.cluster, idle = cdiv(blocks, sms) * sms - blocks;
    return where(blocks > sms,
                 idle * lines_ * requests / (sms * t.blocks_along(ClusterAxis::k) * 8 / 5), 0);
  }

  /// TMA is slow to zero the rows of `a` past its end, once for each stage.
  Term padding_of(const Tiling& t) {
    if (!load_.a.along_k || !target().wgmma) return 0;
    const int64_t extent = t.transposed ? t.n : t.m;
    const Term tiles = cdiv(sizes_[0], extent);
    return (tiles * extent - sizes_[0]) * (stages_ * t.k / line_ * 5 / 2) / tiles;
  }

  /// For a line's worth of K, however quickly the operands come.
  Term shortest_step(const Tiling& t) const {
    const Term area = t.m * n_;
    if (!is_narrow(load_.input)) return area / 4;
    const Term whole = area * 128 / static_cast<int64_t>(rates_.tensor_flops);
    const bool is_whole = t.n % 64 == 0 || t.n <= 32 || operands_[!t.transposed].along_k;
    const Term products = is_whole || !target().wgmma ? whole
                          : t.transposed              ? 2 * whole
                                                      : whole * 6 / 5;
    // Each warpgroup reads all of the right operand, and tensor memory's products only once.
    const Term held = t.m + n_ / blocks_in_product(t);
    const Term read = target().tensor_memory ? held : t.m / 64 * (64 + n_);
    const Term shared_traffic = (held + read) * 3 / 4;
    // A load's latency is spread over the stages. Other targets hide it with more blocks.
    const Term latency = target().wgmma || target().tensor_memory
                             ? rates_.fetch_latency * line_ / (stages_ * (t.k * t.occupancy))
                             : 0;
    return maximum(maximum(products, shared_traffic), latency);
  }

  /// For the SM with the most work.
  Term busy_for(const Tiling& t, Term tiles, Term step) {
    const Term store = store_of(t), units = typical_clusters(t.cluster);
    const int parts_in_cluster = t.blocks_along(ClusterAxis::k);
    if (unpacks_beside_others(t) && !t.split) {
      constexpr int start_and_sum = 384;
      const Term blocks = cdiv(tiles, units);
      return maximum(blocks * 6, 7) * (cdiv(lines_, parts_in_cluster) * step + start_and_sum) / 6;
    }
    if (const int parts = parts_in_cluster; parts > 1) {
      constexpr int next_block = 500;
      const Term exchange = 500 + t.m * n_ * (parts - 1) / parts * 7 / 16;
      return cdiv(tiles, units) * (cdiv(lines_, parts) * step + (store + exchange + next_block)) -
             next_block;
    }
    const Term tile = t.copies > 1 ? maximum(lines_ * step, store * 3 / 2) : lines_ * step + store;
    if (!t.split) return cdiv(tiles, units) * tile;
    const Term rest = tiles % units, parts = minimum(units / maximum(rest, 1), lines_ / 4);
    // Blocks that start at different steps share nothing in L2.
    return tiles / units * tile +
           where(parts > 1, cdiv(lines_, maximum(parts, 1)) * step,
                 cdiv(rest * lines_, units) * maximum(step, (t.m + t.n) * 11 / 4));
  }

  /// The requests to L2 for one step of a tile with this extent on M (axis 0) or N.
  Term rows(int axis, int64_t extent) const {
    // Across K, such a tile is fetched in half lines.
    const bool is_cut = target().wgmma && is_narrow(load_.input) && !operands_[axis].along_k &&
                        extent > 64 && extent % 64 == 32;
    return percent_of(minimum(sizes_[axis], extent) * requests_[axis], is_cut ? 150 : 100);
  }

  const Workload& load_;
  Rates rates_;
  int64_t line_;  // The elements in one of L2's lines.
  std::array<Workload::Side, 2> operands_;
  Term batches_, groups_, lines_, b_overflows_l2_;
  std::array<Term, 2> sizes_, requests_, memory_;
  bool is_fitted_ = false;  // These three are the current tiling's.
  Term n_, stages_;
};

}  // namespace

int count_stages(const Tiling& t, const Workload& load) {
  const int64_t percent = (t.transposed ? load.b : load.a).bytes * t.m +
                          (t.transposed ? load.a : load.b).bytes * t.n / blocks_in_product(t);
  const int64_t stage = percent * t.k * size_of(load.input) / 100;
  int64_t room = shared_room(target(), t.occupancy), result = t.m * t.n * 4;
  // Without a producer, a result leaves through the stages' memory, and a second block on the SM
  // hides more than a fourth stage would, unless steps are short.
  if (!target().register_budgets) {
    const bool is_short = t.k < (is_narrow(load.input) ? line_bytes / size_of(load.input) : 16);
    return std::clamp(stages_that_fit(room, stage, 0), 2, is_short ? 4 : 3);
  }
  if (const int parts = t.blocks_along(ClusterAxis::k); parts > 1) {
    room -= cluster_sum_bytes(t.m, t.n, parts);
    result = std::min(cluster_sum_bytes(t.m, t.n, parts) / (parts - 1), epilogue_bytes * 3 / 4);
  }
  // Such a width may have no divisor that makes good slices, so its result leaves whole.
  if (t.n % 16 != 0 && t.m * t.n * 2 <= 2 * epilogue_bytes)
    room -= std::max<int64_t>(0, t.m * t.n * 2 - epilogue_bytes);
  return std::clamp(stages_that_fit(room - 1024, stage, result), 2, most_stages);
}

Tiling fit(const TilingChoice& choice, const Value& n) {
  Tiling t = choice.tiling;
  if (!choice.fitted_by) return t;
  const Value width = fitted_width(choice, cast(n, i64));
  std::vector<int64_t> widths;
  for (int64_t each = choice.fitted_by; each < t.n; each += choice.fitted_by)
    widths.push_back(each);
  const auto found =
      std::ranges::partition_point(widths, [&](int64_t each) { return !choose(width <= each); });
  if (found != widths.end()) t.n = *found;
  return t;
}

size_t choose_fastest(std::span<const TilingChoice> candidates, const Workload& load) {
  // Without a split, every tiling adds a result's terms in one order.
  const bool may_split = !batch_invariant();
  const auto has_two_margins = [](const TilingChoice& c) {
    return c.few_rows > 0 && c.margin != c.margin_with_few;
  };
  const bool is_single = llvm::any_of(candidates, has_two_margins) &&
                         choose_or(load.batches == 1 && load.groups == 0, false);
  std::vector<int64_t> places;
  for (const auto [place, c] : llvm::enumerate(candidates)) {
    const bool splits = c.tiling.split || c.tiling.blocks_along(ClusterAxis::k) > 1;
    if ((c.margin || (is_single && c.margin_with_few)) &&
        c.tiling.cluster <= target().max_cluster && (may_split || !splits))
      places.push_back(static_cast<int64_t>(place));
  }
  if (places.size() == 1) return places[0];

  // The cost and the place in one key, so that a variant needs few comparisons.
  const int64_t count = std::ssize(candidates);
  Formula keys({load.batches, load.m, load.n, load.k, load.groups});
  CostModel model(load, keys);
  const auto weight = [&](std::optional<int> margin) {
    return margin ? (100 + *margin) * count : 0;
  };
  constexpr int64_t never = std::numeric_limits<int64_t>::max();
  // A long K with a small result is no layer, so its rows never count as few.
  const Term rows = where(keys.input(3) > keys.input(2) * 16, never, keys.input(1));
  Term key = never;
  for (const int64_t place : places) {
    const TilingChoice& c = candidates[place];
    const bool has_two = is_single && has_two_margins(c);
    const Term factor =
        where(has_two ? rows > c.few_rows : 1, weight(c.margin), weight(c.margin_with_few));
    key = minimum(key, where(factor, model.of(c) * factor + place, never));
  }
  const Value best = keys.result() % count;
  return *std::ranges::partition_point(places.begin(), places.end() - 1,
                                       [&](int64_t place) { return !choose(best <= place); });
}

}  // namespace kiln::detail
