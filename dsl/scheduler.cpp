#include "dsl/scheduler.h"

#include <bit>

#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/pipeline.h"

namespace kiln {

namespace {

/// A part must be worth storing and loading again.
constexpr int fewest_steps = 4;
/// The rows of elements that blocks work on together, so that their operands meet in L2.
constexpr int band_height = 2048;

}  // namespace

TileScheduler::TileScheduler(const Tiling& tiling, const Operand& batches, const Operand& m,
                             const Operand& n, const Operand& k, DType accumulator,
                             Epilogue epilogue)
    : tiling_(tiling),
      epilogue_(std::move(epilogue)),
      batches_(batches),
      rows_(cdiv(tiling.transposed ? n : m, tiling.m * tiling.cluster)),
      columns_(cdiv(tiling.transposed ? m : n, tiling.n)),
      steps_(cdiv(k, tiling.k)),
      tiles_(batches_ * rows_ * columns_),
      units_(resident_blocks(m.where) / tiling.cluster),
      whole_tiles_(tiles_) {
  if (!tiling.split) {
    units_ = minimum(units_, tiles_);
    return;
  }
  const Value cut = tiles_ % units_, places = maximum(steps_, 1);
  const Value parts = maximum(minimum(units_ / maximum(cut, 1), places / fewest_steps), 1);
  whole_tiles_ = tiles_ - cut;
  share_ = where(parts > 1, cdiv(places, parts),
                 maximum(cdiv(cut * places, units_), minimum(places, fewest_steps)));
  span_ = where(parts > 1, share_ * parts, places);
  parts_ = workspace({2 * units_, tiling.cluster, tiling.m, tiling.n}, accumulator);
}

Value TileScheduler::grid() const { return units_ * tiling_.cluster; }

/// How many cut tiles this cluster has a part of: 0, 1 or 2. They come last, since L2 serves blocks
/// much faster while they ask for the same lines at the same time.
Value TileScheduler::pieces() const {
  if (!tiling_.split) return 0;
  const Value begin = block() / tiling_.cluster * share_;
  const Value end = minimum(begin + share_, (tiles_ - whole_tiles_) * span_);
  return where(begin < end, 1 + (end > (begin / span_ + 1) * span_), 0);
}

Values TileScheduler::my_bounds(Location where) const {
  const Value unit = block(0, where) / tiling_.cluster;
  return {role_copy(), pieces() + (whole_tiles_ - unit + units_ - 1) / units_,
          current_role().copies};
}

Value TileScheduler::steps_before(const Value& turn) const {
  if (!tiling_.split) return turn * steps_;
  const Value begin = block() / tiling_.cluster * share_ % span_, waves = whole_tiles_ / units_;
  return minimum(turn, waves) * steps_ + where(turn > waves, clamp(steps_ - begin, 0, share_), 0);
}

TileWork TileScheduler::work_at(const Value& turn) const {
  const Value unit = block() / tiling_.cluster;
  TileWork work{
      .first_step = 0, .end_step = steps_, .skipped_steps = 0, .number = turn * units_ + unit};
  if (tiling_.split) {
    const Value piece = turn - whole_tiles_ / units_, tile = unit * share_ / span_ + piece;
    const Value from = unit * share_ - tile * span_;
    work.number = where(piece >= 0, whole_tiles_ + tile, work.number);
    work.first_step = where(piece >= 0, clamp(from, 0, steps_), 0);
    work.end_step = where(piece >= 0, minimum(from + share_, steps_), steps_);
  }
  if (const int copies = current_role().copies; copies > 1)
    work.skipped_steps = steps_before(turn) - steps_before(maximum(turn - (copies - 1), 0));
  locate(work, cluster_rank());
  return work;
}

void TileScheduler::locate(TileWork& work, const Value& rank) const {
  const Value per_batch = rows_ * columns_;
  work.batch = where(batches_ == 1, 0, work.number / per_batch);
  const TileIndex tile =
      banded_tile(work.number - work.batch * per_batch, rows_, columns_,
                  std::max<int>(1, band_height / static_cast<int>(tiling_.m * tiling_.cluster)));
  work.row = tile.row * tiling_.cluster + rank;
  work.column = tile.column;
}

/// A cluster's second part is of the tile that starts within its share.
Tensor TileScheduler::part_of(const Value& number, const Value& unit, const Value& rank) const {
  return (*parts_)[2 * unit + (unit * share_ < (number - whole_tiles_) * span_)][rank];
}

void TileScheduler::run_epilogue(const Value& acc, const TileWork& work,
                                 const Value& first_row) const {
  const Value row = work.row * tiling_.m + first_row, column = work.column * tiling_.n;
  if (!tiling_.transposed) return epilogue_(acc, {acc.shape(), work.batch, row, column});
  epilogue_(transpose(acc), {{acc.dim(1), acc.dim(0)}, work.batch, column, row});
}

void TileScheduler::deliver(const TileWork& work, const Operand& acc) const {
  if (!tiling_.split) return run_epilogue(acc, work, 0);
  for (auto _ : when({work.number < whole_tiles_, acc.where})) run_epilogue(acc, work, 0);
  for (auto _ : otherwise())
    store(part_of(work.number, block() / tiling_.cluster, cluster_rank()), acc,
          {.check_bounds = false, .allow_tma = false});
}

void TileScheduler::finish(Location where) const {
  if (!tiling_.split) return;
  constexpr int in_flight = 4;
  const int64_t height = std::min<int64_t>(tiling_.m, std::bit_floor<uint64_t>(2048 / tiling_.n));
  const auto add_parts = [&] {
    start_next_launch();
    wait_for_previous_launch();
    TileWork work{.number = whole_tiles_ + block(2)};
    locate(work, block(1));
    const Value start = block(2) * span_, last = (start + span_ - 1) / share_;
    Var acc = zeros({height, tiling_.n}, parts_->dtype());
    for (Value unit : range(start / share_, last + 1, in_flight)) {
      Values parts;
      for (int i = 0; i < in_flight; ++i)
        parts.push_back(
            load(part_of(work.number, unit + i, block(1)).tile({height, tiling_.n}, {block(0), 0}),
                 {.mask = unit + i <= last, .check_bounds = false}));
      for (const Value& part : parts) acc += part;
    }
    run_epilogue(acc, work, block(0) * height);
  };
  launch({.grid = {tiling_.m / height, tiling_.cluster, tiles_ - whole_tiles_},
          .warps = 4,
          .dependent = true},
         add_parts, where);
}

Tensor ProductTile::of(const Tensor& tensor, int shrink, Location where) const {
  return tensor.window(
      {shape[0], shape[1] / std::max(shrink, 1)},
      {batch, row, assume_multiple(column / shrink, shape[1] / std::max(shrink, 1))}, where);
}

Tensor ProductTile::rows_of(const Tensor& vector, Location where) const {
  return vector.window({shape[0]}, {row}, where).expand_dims(1);
}

Tensor ProductTile::columns_of(const Tensor& vector, Location where) const {
  return vector.window({shape[1]}, {column}, where).expand_dims(0);
}

}  // namespace kiln
