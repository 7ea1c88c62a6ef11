#include "dsl/tile_queue.h"

#include "dsl/core/host.h"
#include "dsl/core/memory.h"

namespace kiln {

TileQueue::TileQueue(const Operand& rows, const Operand& columns, bool uneven)
    : rows_(rows), columns_(columns) {
  if (uneven) drawn_ = workspace({}, index_type(), {.zeroed = true}, rows.where);
}

Value TileQueue::grid() const { return minimum(resident_blocks(), rows_ * columns_); }

void TileQueue::for_each(const std::function<void(const TileIndex&, const Value&)>& body,
                         Location where) const {
  const Value count = rows_ * columns_;
  // Rows go in bands, so that L2 holds what a row's tiles share and what a column's do. Bands of
  // uneven tiles fill the device twice, which is enough to even out.
  const Value band = drawn_ ? maximum(2 * block_count() / columns_, 1) : 8;
  Var ticket = block(0, where);
  for (auto _ : loop(where)) {
    const Value left = maximum(count - 1 - ticket, 0), done = ticket >= count;
    const Value first_row = left / (band * columns_) * band, within = left % (band * columns_);
    const Value height = minimum(rows_ - first_row, band);
    body({first_row + within % height, within / height}, done);
    leave_if(done);
    // A ticket drawn any sooner might wait behind a long tile while other blocks are idle.
    if (drawn_) ticket = atomic_add(*drawn_, 1, {.order = Order::relaxed});
    ticket += block_count();
  }
}

}  // namespace kiln
