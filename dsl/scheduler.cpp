#include "dsl/scheduler.h"

#include <bit>

#include "compiler/ir/marks.h"
#include "compiler/schedule/tile_order.h"
#include "dsl/cluster_sum.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/reduce.h"
#include "dsl/core/shape.h"
#include "dsl/pipeline.h"
#include "dsl/trace/operands.h"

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
      rows_(cdiv(tiling.transposed ? n : m, tiling.m * tiling.blocks_along(ClusterAxis::m))),
      columns_(cdiv(tiling.transposed ? m : n, tiling.n * tiling.blocks_along(ClusterAxis::n))),
      steps_(cdiv(k, tiling.k)),
      tiles_(batches_ * rows_ * columns_),
      units_(resident_blocks(m.where) / tiling.cluster) {
  require({!tiling.split || !sums_in_cluster(), m.where}, "a tiling splits in one way only");
  if (!tiling.split) {
    // A cluster can sum only once, so there the hardware deals the tiles out.
    units_ = sums_in_cluster() ? tiles_ : minimum(units_, tiles_);
    return;
  }
  shares_ = std::make_shared<detail::StreamK<Value>>(tiles_, units_, steps_, fewest_steps);
  parts_ = workspace({2 * units_, tiling.cluster, tiling.m, tiling.n}, accumulator);
}

Value TileScheduler::grid() const { return units_ * tiling_.cluster; }

Values TileScheduler::my_bounds(Location where) const {
  if (sums_in_cluster()) return {0, 1, 1};
  const Value unit = block(0, where) / tiling_.cluster;
  const Value parts = shares_ ? shares_->parts_of(unit) : 0,
              whole = shares_ ? shares_->whole_tiles() : tiles_;
  return {role_copy(), parts + (whole - unit + units_ - 1) / units_, current_role().copies};
}

Value TileScheduler::steps_before(const Value& turn) const {
  return shares_ ? shares_->steps_before(block() / tiling_.cluster, turn) : turn * steps_;
}

TileWork TileScheduler::work_at(const Value& turn) const {
  const Value unit = block() / tiling_.cluster;
  TileWork work{
      .first_step = 0, .end_step = steps_, .skipped_steps = 0, .number = turn * units_ + unit};
  if (shares_) {
    const auto piece = shares_->piece(unit, turn);
    work.number = piece.tile, work.first_step = piece.first_step, work.end_step = piece.end_step;
  }
  if (sums_in_cluster()) {
    work.first_step = steps_ * cluster_rank() / tiling_.cluster;
    work.end_step = steps_ * (cluster_rank() + 1) / tiling_.cluster;
  }
  if (const int copies = current_role().copies; copies > 1) {
    work.skipped_steps = steps_before(turn) - steps_before(maximum(turn - (copies - 1), 0));
  } else if (tiling_.copies > 1) {
    independent_trips();
    mlir::OpBuilder& builder = detail::tracing().builder;
    builder.getBlock()->getParentOp()->setAttr(ir::unordered_attribute, builder.getUnitAttr());
  }
  locate(work, cluster_rank());
  return work;
}

void TileScheduler::locate(TileWork& work, const Value& rank) const {
  const Value per_batch = rows_ * columns_;
  work.batch = where(batches_ == 1, 0, work.number / per_batch);
  const int down = tiling_.blocks_along(ClusterAxis::m),
            across = tiling_.blocks_along(ClusterAxis::n);
  const TileIndex tile =
      banded_tile(work.number - work.batch * per_batch, rows_, columns_,
                  std::max<int>(1, band_height / static_cast<int>(tiling_.m * down)));
  work.row = down > 1 ? tile.row * down + rank : tile.row;
  work.column = across > 1 ? tile.column * across + rank : tile.column;
}

void TileScheduler::run_epilogue(const Value& acc, const TileWork& work, const Value& first_row,
                                 const Value& first_column) const {
  const Value row = work.row * tiling_.m + first_row,
              column = work.column * tiling_.n + first_column;
  if (!tiling_.transposed) return epilogue_(acc, {acc.shape(), work.batch, row, column});
  epilogue_(transpose(acc), {{acc.dim(1), acc.dim(0)}, work.batch, column, row});
}

void TileScheduler::deliver(const TileWork& work, const Operand& acc) const {
  if (sums_in_cluster())
    return sum_over_cluster(
        acc, [&](const Value& sum, const Value& first) { run_epilogue(sum, work, 0, first); });
  if (!tiling_.split) return run_epilogue(acc, work, 0);
  for (auto _ : when({work.number < shares_->whole_tiles(), acc.where})) run_epilogue(acc, work, 0);
  for (auto _ : otherwise())
    store((*parts_)[shares_->slot(work.number, block() / tiling_.cluster)][cluster_rank()], acc,
          {.check_bounds = false, .allow_tma = false});
}

/// Each thread adds all parts of its own elements.
Value TileScheduler::add_few_parts(const TileWork& work, const Value& first, const Value& last,
                                   int64_t height) const {
  constexpr int in_flight = 4;
  Var acc = zeros({height, tiling_.n}, parts_->dtype());
  for (Value unit : range(first, last + 1, in_flight)) {
    Values parts;
    for (int i = 0; i < in_flight; ++i) {
      const Tensor part = (*parts_)[shares_->slot(work.number, unit + i)][block(1)];
      parts.push_back(load(part.tile({height, tiling_.n}, {block(0), 0}),
                           {.mask = unit + i <= last, .check_bounds = false}));
    }
    for (const Value& part : parts) acc += part;
  }
  return acc;
}

/// Each round of loads waits for L2, so the threads share out the parts too.
Value TileScheduler::add_many_parts(const TileWork& work, const Value& first, const Value& last,
                                    int64_t height) const {
  const int64_t at_once = std::bit_floor<uint64_t>(16384 / height / tiling_.n);
  const Tensor rows = parts_->select(1, block(1)).tile({1, height, tiling_.n}, {0, block(0), 0});
  Var sums = zeros({at_once, height, tiling_.n}, parts_->dtype());
  for (Value unit : range(first, last + 1, at_once)) {
    const Value units = unit + arange(at_once);
    sums += load(rows.take(0, shares_->slot(work.number, units)),
                 {.mask = reshape(units <= last, {-1, 1, 1}), .check_bounds = false});
  }
  return sum(sums, 0);
}

void TileScheduler::finish(Location where) const {
  if (!tiling_.split) return;
  // With so few tiles, each has 16 parts or more.
  const bool are_many = size_of(parts_->dtype()) == 4 && choose(tiles_ * tiling_.cluster <= 8);
  const int64_t elements = !are_many ? 2048 : tiling_.m * tiling_.n > 64 * 128 ? 1024 : 256;
  const int64_t height =
      std::clamp<int64_t>(std::bit_floor<uint64_t>(elements / tiling_.n), 1, tiling_.m);
  const auto add_parts = [&] {
    start_next_launch();
    wait_for_previous_launch();
    TileWork work{.number = shares_->whole_tiles() + block(2)};
    locate(work, block(1));
    const auto [first, last] = shares_->workers_of(block(2));
    run_epilogue(are_many ? add_many_parts(work, first, last, height)
                          : add_few_parts(work, first, last, height),
                 work, block(0) * height);
  };
  // With more blocks on an SM, the assembler would save registers by waiting for each load in turn.
  launch({.grid = {tiling_.m / height, tiling_.cluster, shares_->cut_tiles()},
          .warps = are_many ? 8 : 4,
          .occupancy = are_many ? 0 : 4,
          .stages = are_many ? 1 : 0,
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
