#include "kernels/attention/row_tile.h"

#include "kernels/attention/fp8.h"

namespace kiln::kernels::detail {

RowTile::RowTile(const Value& top, int64_t rows, const Value& group)
    : row(top + iota({rows, 1}, 0)),
      query(row / group),
      first(top / group),
      count((top + rows - 1) / group - first + 1) {}

Value RowTile::attend(const Scoring& scoring, const Walk& walk, const Operands& operands,
                      OnlineSoftmax& softmax, LoopOptions options) const {
  const int64_t n = operands.keys;
  Var acc = zeros({row.dim(0), operands.columns}, f32);
  for (Value step : range(walk.steps.begin, walk.steps.end)) {
    const Value j = walk.tile(step), key = j * n + iota({1, n}, 1);
    const Value scores = walk.masked(scoring.logits(operands.products(j), query, key), step, row);
    const Value logits =
        scoring.masked(scores, query, key, scoring.misses_any(first, count, j * n, n));
    acc *= options.is_long ? softmax.make_room_quickly(logits) : softmax.make_room_for(logits);
    const Value weights = softmax.weigh(logits), values = operands.values(j);
    const Value sum = add_product(cast(weights, values.dtype()), values, acc);
    acc = options.may_lag ? sum : lag(0, sum);
  }
  return acc;
}

}  // namespace kiln::kernels::detail
