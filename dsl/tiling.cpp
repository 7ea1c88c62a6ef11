#include "dsl/tiling.h"

#include <map>

#include "dsl/batch_invariance.h"
#include "dsl/cluster_sum.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/tunable.h"
#include "dsl/trace/formula.h"
#include "dsl/trace/view.h"

namespace kiln {

namespace {

/// A row of an operand's tile is as wide as the widest swizzle.
constexpr int row_bytes = 128;

/// Whether tensor cores multiply it so fast that a step must be a whole row of the widest swizzle.
bool is_narrow(DType input) {
  return input == tf32 || size_of(input) == 1 || (size_of(input) == 2 && is_float(input));
}

/// A tiling, and by how many percent the model must find it faster than the others. Each that is
/// chosen costs a compilation, so those that seldom win by much get a margin.
struct Candidate {
  Tiling tiling;
  std::optional<int> margin = 0;
};
constexpr std::nullopt_t only_if_tuned = std::nullopt;

Tiling split(Tiling t) {
  t.split = true;
  return t;
}

Tiling clustered(Tiling t, int blocks, ClusterAxis axis) {
  t.cluster = blocks;
  t.cluster_axis = axis;
  return t;
}

/// Two such blocks fit on an SM, so the next launch can start beside this one.
Tiling light(Tiling t) {
  t.occupancy = 2;
  return t;
}

/// Tuning records hold places in this list, so new tilings go at its end.
std::vector<Candidate> warpgroup_candidates() {
  const auto whole = [](int64_t m, int64_t n, int warps = 4) { return Tiling{m, n, 0, warps}; };
  const auto in_turn = [](int64_t m, int64_t n) { return Tiling{m, n, 0, 4, 2}; };
  // Only the columns of a tile can be cut finely, so these have M there.
  const auto swapped = [](Tiling t) {
    t.transposed = true;
    return t;
  };
  const auto pair = [](const Tiling& t) { return clustered(t, 2, ClusterAxis::m); };
  const auto pair_in_row = [](const Tiling& t) { return clustered(t, 2, ClusterAxis::n); };
  const auto in_parts = [](const Tiling& t, int parts) {
    return clustered(t, parts, ClusterAxis::k);
  };
  return {
      {whole(128, 256, 8)},
      {in_turn(128, 192)},
      {split(in_turn(128, 192))},
      {whole(64, 128), 4},
      {split(whole(64, 128)), only_if_tuned},
      {pair(whole(128, 256, 8)), only_if_tuned},
      {pair(in_turn(128, 192)), 8},
      {split(pair(in_turn(128, 192))), only_if_tuned},
      {pair(whole(64, 128)), 8},
      {in_turn(128, 128)},
      {split(in_turn(128, 128)), only_if_tuned},
      {whole(64, 192), 8},
      {whole(64, 64)},
      {split(whole(64, 64)), 8},
      {whole(192, 96, 12), 4},
      {whole(192, 64, 12)},
      {swapped(in_turn(128, 176))},
      {swapped(in_turn(128, 160))},
      {swapped(in_turn(128, 144))},
      {swapped(whole(128, 80)), only_if_tuned},
      {swapped(whole(128, 32)), only_if_tuned},
      {swapped(whole(64, 96)), only_if_tuned},
      {swapped(whole(64, 32)), only_if_tuned},
      {light(swapped(whole(64, 16)))},
      {split(swapped(whole(64, 16))), 4},
      {pair(whole(128, 192, 8)), only_if_tuned},
      {in_parts(light(swapped(whole(64, 16))), 2)},
      {in_parts(light(swapped(whole(64, 16))), 4), 4},
      {in_parts(light(swapped(whole(64, 16))), 8), 8},
      {whole(64, 32), 4},
      {in_parts(swapped(whole(64, 64)), 2)},
      {in_parts(light(whole(64, 64)), 8), 4},
      {whole(64, 96)},
      {pair_in_row(swapped(whole(64, 96))), 8},
      {in_parts(whole(64, 128), 2), 8},
      {pair_in_row(swapped(whole(64, 128))), 8},
      {split(whole(128, 64, 8)), 4},
      {in_parts(whole(128, 64, 8), 4), 4},
      {pair_in_row(swapped(whole(128, 96, 8)))},
      {split(pair(whole(128, 128, 8))), 8},
      {in_parts(whole(128, 128, 8), 4), 4},
      {in_parts(swapped(whole(128, 144, 8)), 2), 8},
      {in_parts(swapped(whole(128, 176, 8)), 2), 8},
      {whole(192, 192, 12), 8},
      {swapped(whole(192, 112, 12)), 4},
  };
}

std::vector<Candidate> candidates_for(DType input) {
  if (is_narrow(input) && target().wgmma) return warpgroup_candidates();
  // Where only one block's stages fit on an SM, it needs more warps to keep the SM busy.
  const int warps = target().shared_bytes < 128 * 1024 && !target().register_budgets ? 8 : 4;
  std::vector<Tiling> list = {{128, 128, 0, warps}, {64, 128, 0}, {64, 64, 0}};
  // Without a producer, a result leaves whole, through the memory that the stages had.
  if (!target().register_budgets && target().shared_bytes >= 128 * 256 * 4)
    list.push_back({128, 256, 0, 8});
  if (!is_narrow(input))
    list = {{128, size_of(input) == 8 && !target().wgmma ? 64 : 128, 0, 8}, {32, 64, 0, 2}};
  std::vector<Candidate> both;
  for (const Tiling& t : list) both.insert(both.end(), {{t}, {split(t)}});
  return both;
}

/// Fills in the depth of a step, and the stages.
void fit_to_memory(Tiling& t, DType input) {
  t.k = is_narrow(input) ? row_bytes / size_of(input) : 16;
  // Few columns make a step so short that its barriers would show.
  if (t.n <= 32 && !t.transposed) t.k *= 2;
  // Threads that copy for themselves have no registers for the addresses of a whole step.
  const bool halved = !target().register_budgets && (t.m + t.n) / t.warps >= 64;
  if (halved) t.k /= 2;
  const int64_t stage = (t.m + t.n) * t.k * size_of(input);
  int64_t room = shared_room(target(), t.occupancy), result = t.m * t.n * 4;
  if (!target().register_budgets) {
    // Without a producer, a result leaves through the stages' memory, and a second block on the SM
    // hides more than a fourth stage would.
    t.stages = std::clamp(stages_that_fit(room, stage, 0), 2, halved ? 4 : 3);
    return;
  }
  if (const int parts = t.blocks_along(ClusterAxis::k); parts > 1) {
    room -= cluster_sum_bytes(t.m, t.n, parts);
    result = std::min(cluster_sum_bytes(t.m, t.n, parts) / (parts - 1), epilogue_bytes * 3 / 4);
  }
  t.stages = std::clamp(stages_that_fit(room - 1024, stage, result), 2, 10);
}

bool is_offered(const Tiling& t, const TilingOptions& options) {
  return (t.copies == 1 || options.turns) && (!t.split || options.split) &&
         (t.cluster_axis == ClusterAxis::m || options.any_cluster_axis) &&
         (!t.transposed || (options.transposed && (!options.mixes_columns || t.n <= 32)));
}

using Term = detail::Formula::Term;

Term cdiv(Term a, int64_t b) { return (a + (b - 1)) / b; }
Term cdiv(Term a, Term b) { return (a + b + -1) / b; }

/// Roughly the cycles until a product's last tile is stored. The constants are fitted to the times
/// of some 250 tilings on an H100 and an H200, for 800 random sizes.
class CostModel {
 public:
  CostModel(DType input, const TilingOptions& options, Term batches, Term m, Term n, Term k)
      : input_(input),
        line_(row_bytes / size_of(input)),
        along_k_{options.a_along_k, options.b_along_k},
        batches_(batches),
        lines_(cdiv(k, line_)),
        sizes_{m, n} {
    // Rows that straddle L2's lines take twice the requests.
    for (const int side : {0, 1})
      requests_[side] = where((along_k_[side] ? k : sizes_[side]) % line_, 2, 1);
    const Term b = batches * n * k * size_of(input);
    const Term all = batches * m * (k + n) * size_of(input) + b;
    // Blocks that read the same part of `b` do not all find it in L2.
    memory_ = {all / 2100, (all + b / 5) / 2100};
  }

  Term of(const Tiling& t) {
    // A tile's rows and columns run along these axes of the result.
    const int down = t.transposed, across = !t.transposed;
    const int high = t.blocks_along(ClusterAxis::m), wide = t.blocks_along(ClusterAxis::n);
    const std::array counts{count(down, t.m * high), count(across, t.n * wide)};
    const Term tiles = batches_ * counts[0] * counts[1];
    const Term requests = rows(down, t.m) / wide + rows(across, t.n) / high;
    // The card is limited by power, so data costs time even while it is hidden.
    const Term step = maximum(shortest_step(t), requests * 16 / 10) + (t.m + t.n) / 8;
    const Term busy = busy_for(t, tiles, step);
    const Term l2 = tiles * lines_ * requests / (100 / (high * wide));
    const Term dram = where(counts[down] > 1, memory_[1], memory_[0]);
    // Neither wholly hides the other.
    const Term fetch = maximum(l2, dram) + minimum(l2, dram) / 6;
    const Term total =
        maximum(busy, fetch) + minimum(busy, fetch) * 3 / 8 + padding_of(t) + paid_once(t);
    // These fill one wave. In more, they draw so much power that the card slows down.
    const bool fills_a_wave =
        wide > 1 || (t.split && t.copies == 1 && target().wgmma && is_narrow(input_));
    return fills_a_wave ? where(tiles > typical_clusters(t.cluster), total * 2, total) : total;
  }

 private:
  static int64_t store_of(const Tiling& t) {
    return 120 + t.m * t.n / t.blocks_along(ClusterAxis::k) / 20;
  }

  static int64_t paid_once(const Tiling& t) {
    constexpr int launch = 3500;
    const bool multicasts = t.cluster > 1 && t.cluster_axis != ClusterAxis::k;
    return launch + (t.copies > 1 ? store_of(t) * 3 / 4 : 0) + (multicasts ? 520 : 0) +
           (t.split ? 2400 + t.m * t.n * 9 / 16 : 0);
  }

  /// TMA is slow to zero the rows of `a` past its end, once for each stage.
  Term padding_of(const Tiling& t) {
    if (!along_k_[0] || !target().wgmma) return 0;
    const int64_t extent = t.transposed ? t.n : t.m;
    const Term tiles = count(0, extent);
    return (tiles * extent + sizes_[0] * -1) * (t.stages * t.k / line_ * 5 / 2) / tiles;
  }

  /// For a line's worth of K, however quickly the operands come.
  int64_t shortest_step(const Tiling& t) const {
    const int64_t area = t.m * t.n;
    if (!is_narrow(input_)) return area / 4;
    const bool is_whole = t.n % 64 == 0 || t.n <= 32 || along_k_[!t.transposed];
    const int64_t products = !target().wgmma ? area / 16
                             : is_whole      ? area / 32
                             : t.transposed  ? area / 16
                                             : area * 3 / 80;
    const int64_t shared_traffic = (t.m / 64 * (64 + t.n) + t.m + t.n) * 3 / 4;
    // A load's latency is spread over the stages. Other targets hide it with more blocks.
    const int64_t latency = target().wgmma ? 1850 * line_ / (t.stages * t.k * t.occupancy) : 0;
    return std::max({products, shared_traffic, latency});
  }

  /// For the SM with the most work.
  Term busy_for(const Tiling& t, Term tiles, Term step) {
    const int64_t store = store_of(t), units = typical_clusters(t.cluster);
    if (const int parts = t.blocks_along(ClusterAxis::k); parts > 1) {
      constexpr int next_block = 500;
      const int64_t exchange = 500 + t.m * t.n * (parts - 1) / parts * 7 / 16;
      return cdiv(tiles, units) * (cdiv(lines_, parts) * step + (store + exchange + next_block)) +
             -next_block;
    }
    const Term tile = t.copies > 1 ? maximum(lines_ * step, store * 3 / 2) : lines_ * step + store;
    if (!t.split) return cdiv(tiles, units) * tile;
    const Term rest = tiles % units, parts = minimum(units / maximum(rest, 1), lines_ / 4);
    // Blocks that start at different steps share nothing in L2.
    return tiles / units * tile +
           where(parts > 1, cdiv(lines_, maximum(parts, 1)) * step,
                 cdiv(rest * lines_, units) * maximum(step, (t.m + t.n) * 11 / 4));
  }

  /// How many tiles of this extent cover M (axis 0) or N.
  Term count(int axis, int64_t extent) {
    const auto [entry, is_new] = counts_.try_emplace({axis, extent});
    if (is_new) entry->second = cdiv(sizes_[axis], extent);
    return entry->second;
  }

  /// The requests to L2 for one step of such a tile.
  Term rows(int axis, int64_t extent) {
    const auto [entry, is_new] = rows_.try_emplace({axis, extent});
    if (is_new) entry->second = minimum(sizes_[axis], extent) * requests_[axis];
    return entry->second;
  }

  DType input_;
  int64_t line_;  // The elements in one of L2's lines.
  std::array<bool, 2> along_k_;
  Term batches_, lines_;
  std::array<Term, 2> sizes_, requests_, memory_;
  std::map<std::pair<int, int64_t>, Term> counts_, rows_;
};

}  // namespace

int typical_clusters(int blocks) { return (blocks > 2 ? 120 : 132) / blocks; }

Tiling choose_product_tiling(const Operand& m, const Operand& n, const Operand& k, DType input,
                             const TilingOptions& options) {
  std::vector<Candidate> list = candidates_for(input);
  std::erase_if(list, [&](const Candidate& c) { return !is_offered(c.tiling, options); });
  for (Candidate& candidate : list) fit_to_memory(candidate.tiling, input);
  // Without a split, every tiling adds a result's terms in one order.
  const bool may_split = !batch_invariant();
  const auto numbers = llvm::to_vector(llvm::seq<int64_t>(std::ssize(list)));
  const int64_t tuned = tunable("tiling", {numbers.begin(), numbers.end()}, -1, m.where);
  if (tuned >= 0) return list[tuned].tiling;
  std::erase_if(list, [&](const Candidate& c) {
    const bool splits = c.tiling.split || c.tiling.cluster_axis == ClusterAxis::k;
    return !c.margin || c.tiling.cluster > target().max_cluster || (splits && !may_split);
  });

  // The cost and the number in one key, so that a variant needs few comparisons.
  const int64_t count = std::ssize(list);
  detail::Formula keys({options.batches, m, n, k});
  CostModel model(input, options, keys.input(0), keys.input(1), keys.input(2), keys.input(3));
  Term key = std::numeric_limits<int64_t>::max();
  for (const auto [number, c] : llvm::enumerate(list))
    key = minimum(key, model.of(c.tiling) * ((100 + c.margin.value_or(0)) * count) +
                           static_cast<int64_t>(number));
  const Value best = keys.result() % count;
  return list[*std::ranges::partition_point(numbers.begin(), numbers.begin() + count - 1,
                                            [&](int64_t i) { return !choose(best <= i); })]
      .tiling;
}

bool suits_async_copies(const Tensor& tensor) {
  detail::Trace& trace = detail::tracing();
  const detail::TensorState& state = tensor.state();
  if (!state.is_global() || !ir::is_multiple_of(trace.get(state.address), 16)) return false;
  const int run = 16 / size_of(state.dtype);
  const detail::Resolved view = detail::resolve(state, {});
  const auto uneven = llvm::filter_to_vector<1>(view.axes, [&](const detail::Axis& axis) {
    return !ir::is_multiple_of(trace.get(axis.stride), run);
  });
  return uneven.size() == 1 && detail::constant_of(uneven[0].stride) == 1 &&
         ir::is_multiple_of(trace.get(uneven[0].origin), run);
}

}  // namespace kiln
