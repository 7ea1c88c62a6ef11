#include "kiln/dsl/tiling.h"

#include "kiln/dsl/host.h"
#include "kiln/dsl/math.h"
#include "kiln/dsl/trace/view.h"
#include "kiln/dsl/tunable.h"

namespace kiln {

namespace {

/// A row of a factor's tile is as wide as the widest swizzle.
constexpr int row_bytes = 128;
/// Guards cannot read the device, and an error here costs only speed.
constexpr int typical_sms = 132;

std::vector<Tiling> shapes_for(DType input, const TilingOptions& options) {
  const bool tensor_cores =
      input == tf32 || size_of(input) == 1 || (size_of(input) == 2 && is_float(input));
  if (!tensor_cores) return {{128, size_of(input) == 8 ? 64 : 128, 16, 8}, {32, 64, 16, 2}};
  if (!target().wgmma && target().register_budgets)
    return {{128, 128, 0, 4}, {64, 128, 0, 4}, {64, 64, 0, 4}};
  if (!target().wgmma)
    return {{128, 256, 0, 8},  {256, 128, 0, 8}, {128, 128, 0, 4}, {128, 128, 32, 4},
            {128, 256, 32, 8}, {64, 128, 0, 4},  {64, 64, 0, 4}};
  std::vector<Tiling> list = {{128, 256, 0, 8, 1, 2}, {128, 192, 0, 8, 1, 2}, {128, 64, 0, 4},
                              {64, 128, 0, 4},        {64, 64, 0, 4},         {256, 128, 0, 8},
                              {64, 32, 0, 4},         {64, 256, 0, 4},        {64, 192, 0, 4}};
  for (const int64_t columns : {256, 224, 192, 160, 128, 96}) list.push_back({128, columns, 0, 8});
  if (options.turns)
    list.insert(
        list.end(),
        {{128, 192, 0, 4, 2, 2}, {128, 192, 0, 4, 2}, {128, 160, 0, 4, 2}, {128, 128, 0, 4, 2}});
  if (options.transposed)
    for (const int64_t rows : {128, 64})
      for (const int64_t columns : {16, 32, 64})
        list.push_back({.m = rows, .n = columns, .k = 0, .transposed = true});
  return list;
}

std::vector<Tiling> candidates(DType input, const TilingOptions& options) {
  std::vector<Tiling> list;
  for (Tiling t : shapes_for(input, options)) {
    if (t.m * t.n * options.accumulators > int64_t{192} * 32 * t.warps) continue;
    if (t.k == 0) t.k = row_bytes / size_of(input);
    // Without a producer, the result leaves whole, through the memory of the stages.
    if (!target().wgmma && t.m * t.n * 4 > target().shared_bytes) continue;
    const int64_t epilogue =
        !target().register_budgets
            ? 0
            : std::min<int64_t>(t.m * t.n * 4, target().wgmma ? 32768 : 16384) + 2048;
    const int64_t stage = (t.m + t.n * options.accumulators) * t.k * size_of(input);
    t.stages = std::clamp<int>(static_cast<int>((target().shared_bytes - epilogue) / stage), 2,
                               target().tma ? 10
                               : t.k == 64  ? 3
                                            : 4);
    list.push_back(t);
    t.split = true;
    if (options.split && t.n % 64 != 32 && (t.copies > 1 || t.cluster == 1)) list.push_back(t);
  }
  return list;
}

/// Roughly the cycles until the last tile is stored, with constants from an H100.
Value cost_of(const Tiling& t, DType input, const Value& batches, const Value& m, const Value& n,
              const Value& k) {
  const int64_t area = t.m * t.n, units = typical_sms / t.cluster,
                line = row_bytes / size_of(input);
  // Rows that straddle L2's lines take more requests.
  const Value fetch = (t.m + t.n / t.cluster) * where(k % line == 0 && n % line == 0, 20, 34) / 10;
  // The card is limited by power, so data costs time even while it is hidden.
  const Value step =
      maximum(area / 32, fetch) + (t.m + t.n) / 8 + (t.n % 64 == 32 ? area / 1024 : 0);
  const Value tiles = cast(batches, i64) * cdiv(m, t.m * t.cluster) * cdiv(n, t.n),
              steps = cdiv(k, t.k);
  const int64_t store = 300 + area / 16;
  const Value tile = t.copies > 1 ? maximum(steps * step, 3 * store) + (t.stages < 5 ? 600 : 100)
                                  : steps * step + store;
  const int64_t once = (t.copies > 1 ? 2 * store : 0) + (t.cluster > 1 ? 600 : 0);
  const Value memory = cast(batches, i64) * (cast(m, i64) + n) * k * size_of(input) / 2000;
  const Value rest = tiles % units, whole_waves = tiles / units * tile;
  // Idle SMs leave their power to the others, in a product that is long enough to feel the limit.
  if (!t.split)
    return maximum(whole_waves + where(rest > 0, tile, 0) *
                                     where(whole_waves > 100000, 60 + 40 * rest / units, 100) / 100,
                   memory) +
           once;
  const Value parts = minimum(units / maximum(rest, 1), steps / 4);
  // Blocks that start at different steps share nothing in L2.
  const Value cut = where(parts > 1, cdiv(steps, maximum(parts, 1)) * step,
                          cdiv(rest * steps, units) * maximum(step, (t.m + t.n) * 8));
  return maximum(whole_waves + cut, memory) + once + 4000 + area / 3;
}

}  // namespace

Tiling choose_product_tiling(const Operand& m, const Operand& n, const Operand& k, DType input,
                             const TilingOptions& options) {
  const std::vector<Tiling> list = candidates(input, options);
  const auto numbers = llvm::to_vector(llvm::seq<int64_t>(std::ssize(list)));
  const int64_t tuned = tunable("tiling", {numbers.begin(), numbers.end()}, -1, m.where);
  if (tuned >= 0) return list[tuned];

  // The cost and the number in one key, so that a variant needs just two comparisons.
  const int64_t count = std::ssize(list);
  Value least = std::numeric_limits<int64_t>::max();
  for (const auto& [number, t] : llvm::enumerate(list))
    least = minimum(
        least,
        cost_of(t, input, options.batches, t.transposed ? n : m, t.transposed ? m : n, k) * count +
            number);
  return list[*std::ranges::partition_point(
      numbers.begin(), numbers.end() - 1, [&](int64_t i) { return !choose(least % count <= i); })];
}

bool suits_async_copies(const Tensor& tensor) {
  detail::Trace& trace = detail::tracing();
  const detail::TensorState& state = tensor.state();
  if (!state.is_global() || !ir::is_multiple_of(trace.get(state.address), 16)) return false;
  const int run = 16 / size_of(state.dtype);
  const detail::Resolved view = detail::resolve(state, {});
  const auto uneven = llvm::filter_to_vector<1>(view.axes, [&](const detail::Resolved::Axis& axis) {
    return !ir::is_multiple_of(trace.get(axis.dimension.stride), run);
  });
  return uneven.size() == 1 && detail::constant_of(uneven[0].dimension.stride) == 1 &&
         ir::is_multiple_of(trace.get(uneven[0].dimension.origin), run);
}

}  // namespace kiln
