#include "dsl/tiling.h"

#include "dsl/core/host.h"
#include "dsl/core/tunable.h"
#include "dsl/trace/product_cost.h"
#include "dsl/trace/view.h"

namespace kiln {

namespace {

using detail::is_narrow;

constexpr std::nullopt_t only_if_tuned = std::nullopt;

Tiling whole(int64_t m, int64_t n, int warps = 4) { return {m, n, 0, warps}; }
Tiling in_turn(int64_t m, int64_t n) { return {m, n, 0, 4, 2}; }

Tiling split(Tiling t) {
  t.split = true;
  return t;
}

Tiling clustered(Tiling t, int blocks, ClusterAxis axis) {
  t.cluster = blocks;
  t.cluster_axis = axis;
  return t;
}

Tiling pair(const Tiling& t) { return clustered(t, 2, ClusterAxis::m); }

/// Two such blocks fit on an SM, so the next launch can start beside this one.
Tiling light(Tiling t) {
  t.occupancy = 2;
  return t;
}

/// Tuning records hold places in this list, so new tilings go at its end.
std::vector<TilingChoice> warpgroup_candidates(const TilingOptions& options) {
  // Tiles of any width suit operands that lie along K. Other orders need other tilings.
  using Margin = std::optional<int>;
  const auto by_order = [&](Margin if_both_do, Margin if_only_a_does, Margin otherwise) {
    return !options.a_along_k ? otherwise : options.b_along_k ? if_both_do : if_only_a_does;
  };
  // Only the columns of a tile can be cut finely, so these have M there.
  const auto swapped = [](Tiling t) {
    t.transposed = true;
    return t;
  };
  const auto pair_in_row = [](const Tiling& t) { return clustered(t, 2, ClusterAxis::n); };
  const auto in_parts = [](const Tiling& t, int parts) {
    return clustered(t, parts, ClusterAxis::k);
  };
  // A layer's weights lie along K, and with few tokens it matters most how evenly SMs share them.
  const auto with_few = [&](TilingChoice choice, Margin margin, int64_t rows = 1024) {
    choice.few_rows = rows;
    choice.margin_with_few = by_order(margin, choice.margin, choice.margin);
    return choice;
  };
  const auto up_to = [&](int64_t rows, const Tiling& t, int margin) {
    return with_few({t, only_if_tuned}, margin, rows);
  };
  const auto fitted = [&](int64_t rows, const Tiling& t, int margin) {
    TilingChoice choice = up_to(rows, t, margin);
    choice.fitted_by = (options.mixes_columns ? 16 : 8) * t.blocks_along(ClusterAxis::k);
    return choice;
  };
  return {
      {whole(128, 256, 8)},
      {in_turn(128, 192)},
      {split(in_turn(128, 192))},
      {whole(64, 128), by_order(4, 0, only_if_tuned)},
      {split(whole(64, 128)), only_if_tuned},
      {pair(whole(128, 256, 8)), only_if_tuned},
      {pair(in_turn(128, 192)), by_order(8, 3, -2)},
      {split(pair(in_turn(128, 192))), only_if_tuned},
      with_few({pair(whole(64, 128)), by_order(8, 6, only_if_tuned)}, only_if_tuned),
      {in_turn(128, 128), by_order(0, 4, 12)},
      {split(in_turn(128, 128)), only_if_tuned},
      with_few({whole(64, 192), 4}, 6),
      with_few({whole(64, 64)}, only_if_tuned),
      {split(whole(64, 64)), by_order(8, 8, -2)},
      {whole(192, 96, 12), by_order(8, 4, 0)},
      {whole(192, 64, 12)},
      {swapped(in_turn(128, 176))},
      {swapped(in_turn(128, 160))},
      {swapped(in_turn(128, 144))},
      {swapped(whole(128, 80)), only_if_tuned},
      {swapped(whole(128, 32)), only_if_tuned},
      {swapped(whole(64, 96)), by_order(only_if_tuned, 0, 0)},
      {swapped(whole(64, 32)), only_if_tuned},
      with_few({light(swapped(whole(64, 16)))}, only_if_tuned),
      {split(swapped(whole(64, 16))), 4},
      {pair(whole(128, 192, 8)), only_if_tuned},
      with_few({in_parts(light(swapped(whole(64, 16))), 2)}, 3),
      with_few({in_parts(light(swapped(whole(64, 16))), 4), by_order(0, 0, only_if_tuned)}, 4),
      {in_parts(light(swapped(whole(64, 16))), 8), by_order(8, 0, -2)},
      {whole(64, 32), 4},
      {in_parts(swapped(whole(64, 64)), 2)},
      with_few({in_parts(light(whole(64, 64)), 8), by_order(12, 4, 4)}, -7),
      {whole(64, 96), only_if_tuned},
      with_few({pair_in_row(swapped(whole(64, 96))), 8}, -6),
      {in_parts(whole(64, 128), 2), only_if_tuned},
      {pair_in_row(swapped(whole(64, 128))), by_order(only_if_tuned, 8, 8)},
      {split(whole(128, 64, 8)), by_order(4, 4, -2)},
      {in_parts(whole(128, 64, 8), 4), 4},
      {pair_in_row(swapped(whole(128, 96, 8)))},
      {split(pair(whole(128, 128, 8))), by_order(8, 0, 0)},
      {in_parts(whole(128, 128, 8), 4), 4},
      {in_parts(swapped(whole(128, 144, 8)), 2), only_if_tuned},
      {in_parts(swapped(whole(128, 176, 8)), 2), 8},
      with_few({whole(192, 192, 12), by_order(9, 8, -4)}, -1),
      with_few({swapped(whole(192, 112, 12)), by_order(5, 4, 4)}, 10),
      {whole(64, 48), by_order(0, only_if_tuned, only_if_tuned)},
      {pair(whole(128, 160, 8)), by_order(12, 8, 8)},
      {pair_in_row(swapped(whole(64, 48))), 4},
      {swapped(whole(128, 208, 8)), only_if_tuned},
      {pair_in_row(swapped(whole(128, 112, 8))), by_order(only_if_tuned, 0, 0)},
      {in_parts(whole(128, 128, 8), 2), by_order(only_if_tuned, 10, 10)},
      with_few({in_parts(whole(128, 64, 8), 8), by_order(-2, only_if_tuned, 0)}, only_if_tuned),
      {swapped(whole(128, 192, 8)), by_order(8, 0, 0)},
      {whole(128, 64, 8), by_order(only_if_tuned, 2, 2)},
      {split(pair(whole(128, 64, 8))), by_order(4, 4, 0)},
      {in_turn(128, 64), by_order(only_if_tuned, only_if_tuned, -4)},
      fitted(64, whole(64, 256), -8),
      fitted(64, in_parts(whole(64, 192), 2), -6),
      fitted(64, in_parts(whole(64, 192), 4), -4),
      fitted(128, pair(whole(64, 256)), -5),
      fitted(128, in_parts(whole(128, 192, 8), 2), -5),
      fitted(128, in_parts(whole(128, 192, 8), 4), -1),
      fitted(192, whole(192, 192, 12), -2),
      fitted(192, in_parts(whole(192, 96, 12), 4), 1),
      fitted(256, pair(whole(128, 256, 8)), -1),
      fitted(256, clustered(whole(64, 256), 4, ClusterAxis::m), 1),
      fitted(384, pair(whole(192, 192, 12)), 1),
      fitted(384, in_parts(whole(192, 96, 12), 2), -2),
      up_to(640, in_parts(swapped(whole(64, 192)), 4), 6),
      up_to(640, swapped(whole(192, 144, 12)), 6),
      up_to(640, pair_in_row(swapped(whole(128, 128, 8))), -5),
  };
}

std::vector<TilingChoice> candidates_for(DType input, const TilingOptions& options) {
  if (is_narrow(input) && target().wgmma) return warpgroup_candidates(options);
  // Where only one block's stages fit on an SM, it needs more warps to keep the SM busy.
  const int warps = target().shared_bytes < 128 * 1024 && !target().register_budgets ? 8 : 4;
  std::vector<Tiling> list = {{128, 128, 0, warps}, {64, 128, 0}, {64, 64, 0}};
  // Without a producer, a result leaves whole, through the memory that the stages had.
  if (!target().register_budgets && target().shared_bytes >= 128 * 256 * 4)
    list.push_back({128, 256, 0, 8});
  if (!is_narrow(input))
    list = {{128, size_of(input) == 8 && !target().wgmma ? 64 : 128, 0, 8}, {32, 64, 0, 2}};
  std::vector<TilingChoice> both;
  for (const Tiling& t : list) both.insert(both.end(), {{t}, {split(t)}});
  if (!is_narrow(input) || !target().tensor_memory ||
      (is_integer(input) && !target().tensor_memory_integers))
    return both;
  // Two consumers each have an accumulator in tensor memory, and one fills while the other is read.
  for (const Tiling& t : {in_turn(128, 128), in_turn(128, 192), whole(128, 256, 8)})
    both.insert(both.end(), {{t}, {pair(t)}});
  return both;
}

int64_t depth_of_step(const Tiling& t, DType input) {
  const int64_t line = is_narrow(input) ? detail::line_bytes / size_of(input) : 16;
  // Few columns make a step so short that its barriers would show.
  if (t.n <= 32 && !t.transposed) return 2 * line;
  // Threads that copy for themselves have no registers for the addresses of a whole step.
  return !target().register_budgets && (t.m + t.n) / t.warps >= 64 ? line / 2 : line;
}

bool is_offered(const Tiling& t, const TilingOptions& options) {
  return (t.copies == 1 || options.turns) && (!t.split || options.split) &&
         (t.cluster_axis == ClusterAxis::m || options.any_cluster_axis) &&
         (!t.transposed || (options.transposed && (!options.mixes_columns || t.n <= 32)));
}

Tiling choose_among(const std::vector<TilingChoice>& list, const Workload& load,
                    std::string_view name, Location where) {
  const auto places = llvm::to_vector(llvm::seq<int64_t>(std::ssize(list)));
  const int64_t tuned = tunable(name, {places.begin(), places.end()}, -1, where);
  return detail::fit(list[tuned >= 0 ? tuned : detail::choose_fastest(list, load)], load.n);
}

}  // namespace

int typical_clusters(int blocks) {
  // Large clusters leave some SMs of each group over.
  return std::max(1, (blocks > 2 ? target().sms * 10 / 11 : target().sms) / blocks);
}

Tiling choose_product_tiling(const Operand& m, const Operand& n, const Operand& k, DType input,
                             const TilingOptions& options) {
  std::vector<TilingChoice> list = candidates_for(input, options);
  std::erase_if(list, [&](const TilingChoice& c) { return !is_offered(c.tiling, options); });
  for (TilingChoice& candidate : list) candidate.tiling.k = depth_of_step(candidate.tiling, input);
  const Workload load{m, n, k, input, {options.a_along_k}, {options.b_along_k}, options.batches};
  Tiling best = choose_among(list, load, "tiling", m.where);
  best.stages = detail::count_stages(best, load);
  return best;
}

Tiling choose_tiling(const std::vector<TilingChoice>& choices, const Workload& load,
                     std::string_view name, Location where) {
  require({!choices.empty() && choices[0].margin && !choices[0].tiling.split &&
               choices[0].tiling.cluster == 1,
           where},
          "the first tiling must have a margin, but no split and no cluster, so that it serves any "
          "call");
  Tiling best = name.empty() ? detail::fit(choices[detail::choose_fastest(choices, load)], load.n)
                             : choose_among(choices, load, name, where);
  best.stages = 0;
  return best;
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
