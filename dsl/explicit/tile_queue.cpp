#include "dsl/tile_queue.h"

#include "compiler/schedule/tile_order.h"
#include "dsl/core/host.h"
#include "dsl/core/memory.h"

namespace kiln {

namespace {

/// Up to so many tiles for each block, blocks take them in a fixed order.
constexpr int fixed_waves = 4;

}  // namespace

TileQueue::TileQueue(const Operand& rows, const Operand& columns, bool uneven, int band)
    : rows_(rows), columns_(columns), band_(band) {
  require({band >= 1, rows.where}, "a band must have at least one row");
  if (!uneven) return;
  // Clearing the counter costs a launch, which a few waves of tiles would not win back.
  const Value draws = rows_ * columns_ > fixed_waves * resident_blocks(rows.where);
  drawn_ = workspace({where(draws, 1, 0)}, index_type(), {.zeroed = true}, rows.where);
}

Value TileQueue::grid() const { return minimum(resident_blocks(), rows_ * columns_); }

void TileQueue::for_each(const std::function<void(const TileIndex&, const Value&)>& body,
                         Location where) const {
  const Value count = rows_ * columns_;
  const Value draws = drawn_ ? drawn_->dim(0) > 0 : false;
  const Value band =
      drawn_ ? kiln::where(draws, detail::height_to_even_out(block_count(), columns_), rows_)
             : band_;
  Var ticket = block(0, where);
  for (auto _ : loop(where)) {
    const Value left = maximum(count - 1 - ticket, 0), done = ticket >= count;
    const Value first_row = left / (band * columns_) * band, within = left % (band * columns_);
    const Value height = minimum(rows_ - first_row, band);
    body({first_row + within % height, within / height}, done);
    leave_if(done);
    if (!drawn_) {
      ticket += block_count();
      continue;
    }
    // A ticket drawn any sooner might wait behind a long tile while other blocks are idle.
    const Value drawn = atomic_add((*drawn_)[0], 1, {.order = Order::relaxed}) + block_count();
    // In the fixed order, waves go back and forth, so that a long tile is followed by a short one.
    const Value next_wave = (ticket / block_count() + 1) * block_count();
    ticket = kiln::where(draws, drawn, 2 * next_wave - 1 - ticket);
  }
}

}  // namespace kiln
