#pragma once

#include "compiler/analysis/access.h"
#include "compiler/analysis/linear.h"

namespace kiln::ir {

/// The part of an argument that a window can reach, in any block and any iteration: on each axis,
/// bounds that follow from the call's sizes. So in a loop over `k` below `n`, the tiles `k` and
/// `n + k` of one tensor are apart, and so are its slices `[0, n)` and `[n, 2 n)`.
class Footprint {
 public:
  Footprint(const Access& access, const Linearizer& forms);

  /// Only for an argument that the call writes, whose elements all have addresses of their own.
  bool is_apart_from(const Footprint& other) const;

 private:
  struct Axis {
    Value stride;
    SmallVector<Linear, 2> begins, ends;  ///< Each is a bound by itself.
  };

  Value argument_;  // Its address; null if nothing is known.
  std::vector<Axis> axes_;
};

}  // namespace kiln::ir
