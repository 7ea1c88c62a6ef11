#pragma once

#include <algorithm>

#include "kernels/common.h"

namespace kiln::kernels {

/// The number of a token's residual streams, which has a variant for each value.
inline int count_streams(const Value& extent) {
  constexpr int most = 8;
  require(extent >= 1 && extent <= most, "there must be 1 to 8 streams");
  return static_cast<int>(std::clamp<int64_t>(specialize(extent), 1, most));
}

}  // namespace kiln::kernels
