#pragma once

#include "compiler/schedule/feeds.h"

namespace kiln::ir {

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
  /// Has as many blocks as fit on the device loop over the grid.
  SharedLoads persist(bool pairs);

 private:
  std::array<Value, 3> locate(IrBuilder& at, Value number) const;
  Value draw(IrBuilder& at) const;

  mutable LaunchOp launch_;
  bool uneven_ = false;  // Some blocks have more iterations than others.
  // Blocks that differ only along x, and only along y, have these loads of the inner loops alike.
  std::array<SmallVector<LoadOp>, 2> alike_;
  int axis_ = 0;  // The one of those two with more bytes, or along which products can pair.
  bool pairs_products_ = false;
  std::array<Value, 3> grid_;
  Value count_, resident_;
};

}  // namespace kiln::ir
