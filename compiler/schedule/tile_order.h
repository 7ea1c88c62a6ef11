#pragma once

#include <utility>

// The order in which persistent blocks take their tiles. The compiler's schedules and the explicit
// level's schedulers both follow it, so `Int` is a pass's `Index` or the tracer's `Value`.
namespace kiln::detail {

template <class Int>
struct BandedTile {
  Int row, column;
  Int band;  ///< The number of its band.

  /// With alternate bands running backward, each starts on the columns that the last left in L2.
  Int column_back_and_forth(const Int& columns) const {
    return where((band & 1) == 0, column, columns - 1 - column);
  }
};

/// Tile number `index`, if the tiles go down a band of `height` rows before they go across. L2 then
/// holds the operands along both sides of the tiles that run together.
template <class Int>
BandedTile<Int> find_in_bands(const Int& index, const Int& rows, const Int& columns,
                              const Int& height) {
  const Int per_band = columns * height, band = index / per_band, within = index - band * per_band;
  // Both divisors are constants or the host's as a rule, which is far cheaper than one that varies.
  const Int last_height = maximum((rows - 1) % height + 1, 1), first_row = band * height;
  const Int is_whole = first_row + height <= rows;
  const Int column = where(is_whole, within / height, within / last_height);
  return {first_row + (within - column * where(is_whole, height, last_height)), column, band};
}

/// For tiles that differ in their work: bands that fill the device twice are few enough tiles for
/// L2, and enough to even out.
template <class Int>
Int height_to_even_out(const Int& blocks, const Int& columns) {
  return maximum(blocks * 2 / columns, 1);
}

/// Workers, which are blocks or clusters, take whole tiles in waves. The tiles of a last, partial
/// wave are cut along their steps: each into equal parts where there are few (split-K), or else
/// evenly over all workers (stream-K).
///
/// Each cut tile has `span` places for steps, and each worker takes `share` of those places.
template <class Int>
class StreamK {
 public:
  struct Piece {
    Int tile, first_step, end_step;
  };

  StreamK(const Int& tiles, const Int& workers, const Int& steps, const Int& fewest_steps)
      : workers_(workers), steps_(steps), cut_(tiles % workers), whole_(tiles - cut_) {
    const Int places = maximum(steps, 1);
    const Int parts = maximum(minimum(workers / maximum(cut_, 1), places / fewest_steps), 1);
    share_ = where(parts > 1, cdiv(places, parts),
                   maximum(cdiv(cut_ * places, workers), minimum(places, fewest_steps)));
    span_ = where(parts > 1, share_ * parts, places);
  }

  const Int& whole_tiles() const { return whole_; }
  const Int& cut_tiles() const { return cut_; }
  Int waves() const { return whole_ / workers_; }

  /// How many cut tiles a worker has a part of: 0, 1 or 2. They come after its whole tiles, since
  /// L2 serves blocks much faster while they ask for the same lines at the same time.
  Int parts_of(const Int& worker) const {
    const Int begin = worker * share_, end = minimum(begin + share_, cut_ * span_);
    return where(begin < end, 1 + (end > (begin / span_ + 1) * span_), 0);
  }

  /// What a worker does in its turn of that number.
  Piece piece(const Int& worker, const Int& turn) const {
    const Int whole = turn * workers_ + worker;
    const Int part = turn - waves(), tile = worker * share_ / span_ + part;
    const Int from = worker * share_ - tile * span_;
    return {where(part >= 0, whole_ + tile, whole),
            where(part >= 0, minimum(maximum(from, 0), steps_), 0),
            where(part >= 0, minimum(from + share_, steps_), steps_)};
  }

  Int steps_before(const Int& worker, const Int& turn) const {
    const Int begin = worker * share_ % span_;
    return minimum(turn, waves()) * steps_ +
           where(turn > waves(), minimum(maximum(steps_ - begin, 0), share_), 0);
  }

  /// The first and the last worker that have a part of the cut tile `index`, which counts from 0.
  std::pair<Int, Int> workers_of(const Int& index) const {
    const Int start = index * span_;
    return {start / share_, (start + span_ - 1) / share_};
  }

  /// Where a worker leaves its part of a tile, among two slots for each worker. The second is for
  /// the tile that starts within its share.
  Int slot(const Int& tile, const Int& worker) const {
    return 2 * worker + (worker * share_ < (tile - whole_) * span_);
  }

 private:
  Int workers_, steps_, cut_, whole_, span_, share_;
};

}  // namespace kiln::detail
