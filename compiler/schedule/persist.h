#pragma once

#include "compiler/ir/index.h"
#include "compiler/schedule/feeds.h"

namespace kiln::ir {

/// Of the workspaces that a schedule adds. No other tensor has these numbers.
inline constexpr int counter_resource = INT32_MAX, parts_resource = INT32_MAX - 1;
int workspaces_left(LaunchOp launch);

/// Loads that both blocks of a cluster make alike if the host's `condition` holds.
struct SharedLoads {
  SmallVector<LoadOp> loads;
  Value condition;
};

/// How the work of a launch's blocks depends on their places in the grid.
class Blocks {
 public:
  Blocks(LaunchOp launch, ArrayRef<Feed> feeds);

  /// Why each block must stay where its author has placed it; empty if it need not.
  std::string obstacle_to_moving() const;
  /// Why one block cannot do the work of several; empty if it can.
  std::string obstacle_to_persisting() const;
  /// Whether neighbours can load operands together.
  bool can_pair() const;
  /// Whether a spare block can run a tile a second time, if it does not store.
  bool can_repeat_tile() const;
  /// Has as many blocks as fit on the device loop over the grid. With `fills_device`, they all
  /// start even if there are fewer tiles, and the tiles come in whole clusters.
  SharedLoads persist(bool pairs, bool fills_device);

 private:
  std::array<Value, 3> locate(Index number) const;
  Index draw(IrBuilder& at);

  mutable LaunchOp launch_;
  IrBuilder host_;
  bool uneven_ = false;  // Some blocks have more iterations than others.
  // Blocks that differ only along x, and only along y, have these loads of the inner loops alike.
  std::array<SmallVector<LoadOp>, 2> alike_;
  int axis_ = 0;  // The one of those two with more bytes, or along which products can pair.
  bool pairs_products_ = false;
  std::array<Index, 3> grid_;
  Index count_, resident_;
};

}  // namespace kiln::ir
