#pragma once

#include <functional>
#include <variant>

#include "algebra.h"

// The language of `kiln layout`; docs/layouts.md has its grammar.
namespace kiln::detail {

/// A layout from (thread, value) to the column-major index in a matrix.
struct ThreadValueLayout {
  Layout layout;
  int64_t rows = 1, columns = 1;
};

using LayoutValue = std::variant<IntTuple, Layout, Tiler, OffsetLayout, Swizzle, ThreadValueLayout>;

/// Gives the value of a bare name, such as an atom's, or throws.
using LayoutNames = std::function<LayoutValue(std::string_view name)>;

inline constexpr size_t max_expression_bytes = 65536;
inline constexpr int max_expression_depth = 64;

KILN_API LayoutValue evaluate_layout(std::string_view expression, const LayoutNames& names = {});
KILN_API std::string format_layout_value(const LayoutValue& value);

}  // namespace kiln::detail
