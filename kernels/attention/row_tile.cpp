#include "kernels/attention/row_tile.h"

#include "kernels/attention/fp8.h"

namespace kiln::kernels::detail {

Value RowTile::attend(const Walk& walk, OnlineSoftmax& softmax) const {
  const Value row = top + iota({rows, keys}, 0), query = row / group;
  Var acc = zeros({rows, columns}, f32);
  for (Value step : range(walk.steps.begin, walk.steps.end)) {
    const Value j = walk.tile(step), key = j * keys + iota({rows, keys}, 1);
    const Value logits =
        scoring.masked(walk.masked(scoring.logits(products(j), query, key), step, row), query, key,
                       scoring.misses_any(first(), count(), j * keys, keys));
    acc *= is_long ? softmax.make_room_quickly(logits) : softmax.make_room_for(logits);
    const Value weights = softmax.weigh(logits), v = values(j);
    const Value sum = add_product(cast(weights, v.dtype()), v, acc);
    acc = may_lag ? sum : lag(0, sum);
  }
  return acc;
}

}  // namespace kiln::kernels::detail
