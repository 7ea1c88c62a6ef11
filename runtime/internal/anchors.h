#pragma once

#include <optional>
#include <vector>

#include "runtime/plan.h"

namespace kiln::detail {

inline constexpr int no_anchor = -1;
/// Tensors that move by multiples of this keep their class.
inline constexpr int64_t anchor_step = 16;

/// For each argument of a plan's only launch, the call's tensor that it moves with, or `no_anchor`.
/// None if moving tensors by multiples of `anchor_step` could change anything else in the plan.
std::optional<std::vector<int>> anchors_of(const Plan& plan);

}  // namespace kiln::detail
