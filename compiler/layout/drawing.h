#pragma once

#include "expression.h"

namespace kiln::detail {

inline constexpr int64_t max_drawn_cells = 65536;

/// An SVG picture. A layout is a grid of offsets, with mode 0 down and the other modes across; a
/// swizzle is the grid of one period; a thread-value layout is its matrix, with each owner.
KILN_API std::string draw_svg(const LayoutValue& value);

}  // namespace kiln::detail
