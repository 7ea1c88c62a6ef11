#include "kiln/kernels/blocking.h"

#include <numeric>

#include "kiln/kernels/map.h"

namespace kiln::kernels {

Blocking choose_blocking(const std::vector<Blocking>& choices, const Value& m, const Value& n,
                         const Value& ragged) {
  const int64_t count = std::ssize(choices);
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (const int64_t tuned = tunable("blocking", numbers, -1); tuned >= 0) return choices.at(tuned);

  Value least = std::numeric_limits<int64_t>::max();
  for (int64_t number = 0; number < count; ++number) {
    const Blocking& t = choices[number];
    const Value tiles = (cast(cdiv(m, t.m * t.cluster), i64) + ragged / 2) * cdiv(n, t.n);
    // A step takes as long as its multiplying or its loading, and a little of both.
    const int64_t step = std::max(t.m * t.n, 64 * (t.m + t.n / t.cluster)) + 4 * (t.m + t.n);
    least = minimum(least, cdiv(tiles, typical_sms / t.cluster) * step * count + number);
  }
  int64_t number = 0;
  while (number + 1 < count && !choose(least % count == number)) ++number;
  return choices[number];
}

Tensor in_aligned_rows(const Tensor& tensor) {
  if (tensor.is_contiguous(-1) && suits_async_copies(tensor)) return tensor;
  const Tensor copy = aligned_workspace(tensor.shape(), tensor.dtype());
  map_elements({tensor}, {copy}, [](const Values& same) { return same; });
  return copy;
}

void launch_blocks(const Blocking& blocking, const Value& rows, const Value& columns,
                   const std::function<void()>& body, Location where) {
  const Value tiles = cdiv(rows, blocking.cluster) * blocking.cluster * columns;
  launch({.grid = minimum(resident_blocks(), tiles),
          .warps = blocking.warps,
          .cluster = blocking.cluster,
          .occupancy = blocking.occupancy},
         body, where);
}

}  // namespace kiln::kernels
