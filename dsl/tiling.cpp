#include "dsl/tiling.h"

#include <map>

#include "dsl/batch_invariance.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/tunable.h"
#include "dsl/trace/formula.h"
#include "dsl/trace/view.h"

namespace kiln {

namespace {

/// A row of an operand's tile is as wide as the widest swizzle.
constexpr int row_bytes = 128;
/// Guards cannot read the device, and an error here costs only speed.
constexpr int typical_sms = 132;

/// Whether tensor cores multiply it so fast that a step must be a whole row of the widest swizzle.
bool is_narrow(DType input) {
  return input == tf32 || size_of(input) == 1 || (size_of(input) == 2 && is_float(input));
}

/// Each of these is the fastest for some sizes, and each costs a bundle a variant.
std::vector<Tiling> warpgroup_shapes() {
  std::vector<Tiling> list;
  const auto add = [&](Tiling t, bool split_too) {
    list.push_back(t);
    t.split = true;
    if (split_too) list.push_back(t);
  };
  for (const int cluster : {1, 2}) {
    add({.m = 128, .n = 256, .warps = 8, .cluster = cluster}, false);
    add({.m = 128, .n = 192, .copies = 2, .cluster = cluster}, true);
    add({.m = 64, .n = 128, .cluster = cluster}, cluster == 1);
  }
  add({.m = 128, .n = 128, .copies = 2}, true);
  add({.m = 64, .n = 192}, false);
  add({.m = 64, .n = 64}, true);
  for (const int64_t n : {96, 64}) add({.m = 192, .n = n, .warps = 12}, false);
  // Only the columns of a tile can be cut finely, and then only if K is their innermost axis.
  for (const int64_t n : {176, 160, 144})
    add({.m = 128, .n = n, .copies = 2, .transposed = true}, false);
  for (const int64_t n : {80, 32}) add({.m = 128, .n = n, .transposed = true}, false);
  for (const int64_t n : {96, 32, 16}) add({.m = 64, .n = n, .transposed = true}, n == 16);
  add({.m = 128, .n = 192, .warps = 8, .cluster = 2}, false);
  return list;
}

std::vector<Tiling> shapes_for(DType input) {
  if (is_narrow(input) && target().wgmma) return warpgroup_shapes();
  // Where only one block's stages fit on an SM, it needs more warps to keep the SM busy.
  const int warps = target().shared_bytes < 128 * 1024 && !target().register_budgets ? 8 : 4;
  std::vector<Tiling> list = {{128, 128, 0, warps}, {64, 128}, {64, 64}};
  // Without a producer, a result leaves whole, through the memory that the stages had.
  if (!target().register_budgets && target().shared_bytes >= 128 * 256 * 4)
    list.push_back({128, 256, 0, 8});
  if (!is_narrow(input))
    list = {{128, size_of(input) == 8 && !target().wgmma ? 64 : 128, 0, 8}, {32, 64, 0, 2}};
  std::vector<Tiling> both;
  for (const Tiling& t : list) {
    both.push_back(t);
    both.emplace_back(t).split = true;
  }
  return both;
}

std::vector<Tiling> candidates(DType input, const TilingOptions& options) {
  std::vector<Tiling> list;
  for (Tiling t : shapes_for(input)) {
    if ((t.copies > 1 && !options.turns) || (t.split && !options.split) ||
        (t.transposed && (!options.transposed || (options.mixes_columns && t.n > 32))))
      continue;
    t.k = is_narrow(input) ? row_bytes / size_of(input) : 16;
    // Threads that copy for themselves have no registers for the addresses of a whole step.
    const bool halved = !target().register_budgets && (t.m + t.n) / t.warps >= 64;
    if (halved) t.k /= 2;
    const int64_t stage = (t.m + t.n) * t.k * size_of(input);
    // Without a producer, a result leaves through the stages' memory, and a second block on the SM
    // hides more than a fourth stage would.
    const int64_t room = shared_room(target(), 1);
    t.stages = target().register_budgets
                   ? std::clamp(stages_that_fit(room - 1024, stage, t.m * t.n * 4), 2, 10)
                   : std::clamp(stages_that_fit(room, stage, 0), 2, halved ? 4 : 3);
    list.push_back(t);
  }
  return list;
}

using Term = detail::Formula::Term;

Term cdiv(Term a, int64_t b) { return (a + (b - 1)) / b; }
Term cdiv(Term a, Term b) { return (a + b + -1) / b; }

/// Roughly the cycles until a product's last tile is stored. The constants are fitted to the times
/// of all candidates on an H200, for some ninety sizes.
class CostModel {
 public:
  CostModel(DType input, Term batches, Term m, Term n, Term k)
      : input_(input), batches_(batches), sizes_{m, n} {
    const int64_t line = row_bytes / size_of(input);
    steps_ = cdiv(k, line);
    // Rows that straddle L2's lines take twice the requests.
    requests_ = {where(k % line, 2, 1), where(k % line + n % line, 2, 1)};
    const Term bytes = batches_ * (m + n) * k * size_of(input);
    // Blocks that read the same part of `b` do not all find it in L2.
    memory_ = {bytes / 2330, bytes / 1360};
  }

  /// A split tiling must follow its unsplit twin.
  Term of(const Tiling& t) {
    const int64_t area = t.m * t.n, units = typical_sms / t.cluster;
    const int64_t store = 130 + area / (t.transposed ? 8 : 24);
    int64_t once = (t.copies > 1 ? store * 6 / 10 : 0) + (t.cluster > 1 ? 1400 : 0);
    Term busy;
    if (t.split) {
      const Term rest = tiles_ % units, parts = minimum(units / maximum(rest, 1), steps_ / 4);
      // Blocks that start at different steps share nothing in L2.
      busy = tiles_ / units * tile_ +
             where(parts > 1, cdiv(steps_, maximum(parts, 1)) * step_,
                   cdiv(rest * steps_, units) * maximum(step_, (t.m + t.n) * 32 / 10));
      once += 3700 + area * 55 / 100;
    } else {
      step_ = step_of(t);
      tiles_ = batches_ * count(t.transposed, t.m * t.cluster) * count(!t.transposed, t.n);
      tile_ = t.copies > 1 ? maximum(steps_ * step_, store * 3 / 2) + 50 : steps_ * step_ + store;
      fetch_ = where(count(0, t.transposed ? t.n : t.m * t.cluster) > 1, memory_[1], memory_[0]);
      busy = cdiv(tiles_, units) * tile_;
    }
    return maximum(busy, fetch_) + minimum(busy, fetch_) * 2 / 3 + once;
  }

 private:
  Term step_of(const Tiling& t) {
    const int64_t area = t.m * t.n;
    const int64_t products = !is_narrow(input_) ? area / 4
                             : !target().wgmma
                                 ? area / 16
                                 : 20 + area / (t.n % 64 == 0 || t.transposed ? 32 : 29);
    const int64_t shared_traffic = (t.m / 64 * (64 + t.n) + t.m + t.n) * 84 / 100;
    const Term requests = minimum(sizes_[t.transposed], t.m) * requests_[0] +
                          minimum(sizes_[!t.transposed], t.n) / t.cluster * requests_[1];
    // The card is limited by power, so data costs time even while it is hidden.
    return maximum(std::max(products, shared_traffic), requests * 16 / 10) + (t.m + t.n) / 8;
  }

  /// How many tiles of this extent cover M (axis 0) or N.
  Term count(int axis, int64_t extent) {
    const auto [entry, is_new] = counts_.try_emplace({axis, extent});
    if (is_new) entry->second = cdiv(sizes_[axis], extent);
    return entry->second;
  }

  DType input_;
  Term batches_, steps_;
  std::array<Term, 2> sizes_, requests_, memory_;
  std::map<std::pair<int, int64_t>, Term> counts_;
  Term step_, tiles_, tile_, fetch_;  // Of the last unsplit tiling.
};

}  // namespace

Tiling choose_product_tiling(const Operand& m, const Operand& n, const Operand& k, DType input,
                             const TilingOptions& options) {
  const std::vector<Tiling> list = candidates(input, options);
  const auto numbers = llvm::to_vector(llvm::seq<int64_t>(std::ssize(list)));
  const bool may_split = !batch_invariant();
  const int64_t tuned = tunable("tiling", {numbers.begin(), numbers.end()}, -1, m.where);
  if (tuned >= 0) return list[tuned];

  // The cost and the number in one key, so that a variant needs just two comparisons.
  const int64_t count = std::ssize(list);
  detail::Formula keys({options.batches, m, n, k});
  CostModel model(input, keys.input(0), keys.input(1), keys.input(2), keys.input(3));
  Term key = std::numeric_limits<int64_t>::max();
  for (const int64_t number : numbers)
    if (may_split || !list[number].split)
      key = minimum(key, model.of(list[number]) * count + number);
  const Value best = keys.result() % count;
  return list[*std::ranges::partition_point(numbers.begin(), numbers.end() - 1,
                                            [&](int64_t i) { return !choose(best <= i); })];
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
