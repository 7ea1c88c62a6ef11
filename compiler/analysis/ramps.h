#pragma once

#include "compiler/analysis/linear.h"

// Tiles of indices as affine functions of the place in the tile. With rows along axis 0,
// `i * 64 + iota({64, 1}, 0) - iota({1, 32}, 1)` starts at 64 i, and has the steps 1 and -1.
namespace kiln::ir {

/// For each axis of a tile, the axis of the larger tile that it ends up on.
using Axes = SmallVector<int>;

/// The axes of the source of an operation that only repeats elements, or adds or drops unit axes.
std::optional<Axes> source_axes(Operation* op, const Axes& axes);

/// A tile whose element is `start` plus each index times its axis's step, but for overflow.
struct Ramp {
  /// Of a scalar, or of a tile with these `axes` among `rank`.
  static std::optional<Ramp> of(Value value, const Axes& axes, size_t rank, const Linearizer& forms,
                                int depth = 12);

  Ramp& add(const Ramp& other, int64_t factor);
  bool is_flat() const {
    return llvm::all_of(steps, [](int64_t step) { return step == 0; });
  }
  /// Whether it stays close to 0.
  bool is_small() const;

  Linear start;
  SmallVector<int64_t> steps;
};

}  // namespace kiln::ir
