#pragma once

#include <memory>
#include <optional>

#include "core/control.h"
#include "tiling.h"

namespace kiln {

namespace detail {
template <class Int>
class StreamK;
}

/// One tile of a product, or some of its steps along K.
struct TileWork {
  Value batch, row, column;
  Value first_step, end_step;
  /// The steps that the role's other copies have taken since this copy's last piece of work.
  Value skipped_steps;
  Value number;  ///< The tile's place in the order.
};

/// Where a tile of a product belongs.
struct KILN_API ProductTile {
  /// That part of a [batches, M, N] tensor. With `shrink`, its N is that many times shorter.
  Tensor of(const Tensor& tensor, int shrink = 1, Location where = Location::current()) const;
  /// The part, as [m, 1], of a vector with an element for each row; and as [1, n], for each column.
  Tensor rows_of(const Tensor& vector, Location where = Location::current()) const;
  Tensor columns_of(const Tensor& vector, Location where = Location::current()) const;

  Shape shape;
  Value batch, row, column;  ///< Of its first element.
};

/// Receives a finished accumulator, and stores whatever it makes of it. It may be traced more than
/// once, with tiles of different shapes.
using Epilogue = std::function<void(const Value& acc, const ProductTile& tile)>;

/// Shares a product's tiles out among the blocks of a persistent launch, in an order that suits L2.
/// Where tiles are too few, it cuts them along K, and adds the parts in a fixed order:
///
/// - With `ClusterAxis::k`, each tile has a cluster, which adds through shared memory.
/// - With `Tiling::split`, the tiles of the last, partial wave are cut: each into equal parts where
///   there are few (split-K), or else evenly over all blocks (stream-K). A second launch adds them.
class KILN_API TileScheduler {
 public:
  /// For `batches` products of [m,k] by [k,n], or their transposes if the tiling says so. Make it
  /// just before the launch.
  TileScheduler(const Tiling& tiling, const Operand& batches, const Operand& m, const Operand& n,
                const Operand& k, DType accumulator, Epilogue epilogue);

  Value grid() const;
  /// A traced range over this block's work. The copies of a role get it in turn. In a plain
  /// loop, the compiler makes those copies if the tiling has two.
  auto my_work(Location where = Location::current()) const {
    const Values bounds = my_bounds(where);
    return mapped_range(bounds[0], {bounds[1], where}, bounds[2],
                        [this](const Value& n) { return work_at(n); });
  }
  /// Gives a whole tile's accumulator to the epilogue, or keeps that of a part.
  void deliver(const TileWork& work, const Operand& acc) const;
  /// After the launch: gives the cut tiles, if there can be any, to the epilogue.
  void finish(Location where = Location::current()) const;

 private:
  Values my_bounds(Location where) const;
  TileWork work_at(const Value& turn) const;
  void locate(TileWork& work, const Value& rank) const;
  Value steps_before(const Value& turn) const;
  /// Both add `height` rows of the parts that the clusters from `first` to `last` have left.
  Value add_few_parts(const TileWork& work, const Value& first, const Value& last,
                      int64_t height) const;
  Value add_many_parts(const TileWork& work, const Value& first, const Value& last,
                       int64_t height) const;
  void run_epilogue(const Value& acc, const TileWork& work, const Value& first_row,
                    const Value& first_column = 0) const;
  bool sums_in_cluster() const { return tiling_.blocks_along(ClusterAxis::k) > 1; }

  Tiling tiling_;
  Epilogue epilogue_;
  Value batches_, rows_, columns_, steps_, tiles_;
  Value units_;                                           // Clusters in the grid.
  std::shared_ptr<const detail::StreamK<Value>> shares_;  // With `Tiling::split`.
  std::optional<Tensor> parts_;
};

}  // namespace kiln
