#include "kiln/dsl/tiling.h"

#include <numeric>

#include "kiln/dsl/host.h"
#include "kiln/dsl/math.h"
#include "kiln/dsl/tunable.h"

namespace kiln {

namespace {

/// A row of a factor's tile is as wide as the widest swizzle.
constexpr int row_bytes = 128;
/// Guards cannot read the device, and an error here costs only speed.
constexpr int typical_sms = 132;

std::vector<Tiling> candidates(DType input, const TilingOptions& options) {
  std::vector<Tiling> list;
  if (input == f32 || input == f64) {
    list = {{128, input == f32 ? 128 : 64, 16, 8}, {32, 64, 16, 2}};
  } else if (!target().wgmma) {
    list = {{128, 128, 0, 4}, {64, 128, 0, 4}, {64, 64, 0, 4}};
  } else {
    list = {{128, 256, 0, 8, 1, 2}, {128, 192, 0, 8, 1, 2}, {128, 128, 0, 8, 1, 2},
            {128, 256, 0, 8, 1, 1}, {128, 128, 0, 8, 1, 1}, {128, 64, 0, 4, 1, 1},
            {64, 128, 0, 4, 1, 2},  {64, 64, 0, 4, 1, 1},   {256, 128, 0, 8, 1, 2},
            {256, 192, 0, 8, 1, 2}, {192, 192, 0, 12, 1, 2}};
    if (options.turns)
      list.insert(list.end(),
                  {{128, 128, 0, 4, 2, 2}, {128, 192, 0, 4, 2, 2}, {64, 256, 0, 4, 2, 2}});
  }
  std::erase_if(list, [&](const Tiling& t) {
    return t.m * t.n * options.accumulators > int64_t{192} * 32 * t.warps;
  });
  for (Tiling& t : list) {
    if (t.k == 0) t.k = row_bytes / size_of(input);
    const int64_t epilogue = target().wgmma ? 33 * 1024 : 17 * 1024;
    t.stages = std::clamp<int>((target().shared_bytes - epilogue) /
                                   ((t.m + t.n * options.accumulators) * t.k * size_of(input)),
                               2, 8);
  }
  return list;
}

/// Roughly the cycles until the last tile is stored.
Value cost_of(const Tiling& t, const Value& m, const Value& n, const Value& k) {
  const int64_t multiply = t.m * t.n / 32, fetch = (t.m + t.n / t.cluster) * row_bytes / 36;
  const int64_t step = std::max(multiply, fetch) + std::min(multiply, fetch) / 8;
  const int64_t store = t.m * t.n / 12, overlapped = t.copies > 1 ? store : 0;
  const Value waves =
      cdiv(cast(cdiv(m, t.m * t.cluster), i64) * cdiv(n, t.n), typical_sms / t.cluster);
  return waves * (cdiv(k, t.k) * step + (store - overlapped)) + overlapped + 400 * (t.cluster - 1);
}

}  // namespace

Tiling choose_product_tiling(const Operand& m, const Operand& n, const Operand& k, DType input,
                             TilingOptions options) {
  const std::vector<Tiling> list = candidates(input, options);
  std::vector<int64_t> numbers(list.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  if (const int64_t tuned = tunable("tiling", numbers, -1, m.where); tuned >= 0)
    return list.at(tuned);

  Value best = 0, least = cost_of(list[0], m, n, k);
  for (size_t i = 1; i < list.size(); ++i) {
    const Value cost = cost_of(list[i], m, n, k);
    best = where(cost < least, i, best);
    least = minimum(cost, least);
  }
  return *std::ranges::find_if(list, [&, i = 0](const Tiling&) mutable {
    return ++i == std::ssize(list) || choose(best < i);
  });
}

}  // namespace kiln
