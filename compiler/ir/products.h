#pragma once

#include "compiler/ir/distribution.h"
#include "compiler/targets/atoms.h"

namespace kiln::ir {

/// Plain multiply-adds, which serve any type and shape. A warp's lanes stand 4 by 8, and each has a
/// square of 4, 2 or 1 elements a `side`.
MmaAtom scalar_atom(int side);

/// An atom repeated over groups of threads to cover an [M,K] by [K,N] product.
struct Product {
  Product(MmaAtom atom, int along_m, int along_n, int64_t m, int64_t n, int64_t k);
  /// Of an `mma` whose atom is chosen.
  explicit Product(MmaOp op);

  bool is_scalar() const { return atom.instruction.empty(); }
  /// The thread digits of each operand's layout.
  Digits a_threads() const;
  Digits b_threads() const;
  Digits c_threads() const;
  /// Of a sparse product: each of four neighbouring lanes has one of four columns of positions.
  Digits position_threads() const;
  /// For the scales of a (0) or of b (1).
  Digits scale_threads(int side) const;
  /// The offsets of a thread's values within one atom, in the order of the instruction's registers.
  SmallVector<Point> a_values() const;
  SmallVector<Point> b_values() const;
  SmallVector<Point> c_values() const;
  /// How many columns of the result one group has.
  int64_t columns_per_group() const { return round_up(ceil_div(n, along_n), atom.n); }
  /// From one group's first column to the next group's.
  int64_t group_step() const { return interleaved ? atom.n : columns_per_group(); }

  MmaAtom atom;
  int along_m, along_n;
  int64_t m, n, k;
  /// The groups' rows always interleave. With this their columns do too, as in CuTe.
  bool interleaved = false;
};

}  // namespace kiln::ir
