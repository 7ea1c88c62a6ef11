#pragma once

#include "algebra.h"

// CuTe's names for building layouts, and for looking into a tuple, a layout or a tensor.
namespace kiln {

IntTuple make_shape(const auto&... modes) { return IntTuple::of({IntTuple(modes)...}); }
IntTuple make_stride(const auto&... modes) { return make_shape(modes...); }
IntTuple make_coord(const auto&... modes) { return make_shape(modes...); }
Tiler make_tile(const auto&... modes) { return Tiler::by_mode({Tiler(modes)...}); }

inline Layout make_layout(const IntTuple& shape, const IntTuple& stride,
                          std::source_location where = std::source_location::current()) {
  return {shape, stride, where};
}
inline Layout make_layout(const IntTuple& shape) { return Layout::column_major(shape); }
/// The layout that has these as its modes.
template <std::same_as<Layout> First, std::same_as<Layout>... Rest>
Layout make_layout(const First& first, const Rest&... rest) {
  return Layout::of({first, rest...});
}

namespace by_argument {

// These references live only within the call that took the argument.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter)
inline const IntTuple& shape_of(const IntTuple& tuple) { return tuple; }
inline const IntTuple& shape_of(const Layout& layout) { return layout.shape(); }
inline const Layout& layout_of(const Layout& layout) { return layout; }
// NOLINTEND(bugprone-return-const-ref-from-parameter)

template <class T>
concept HasShape = std::derived_from<T, Found> && requires(const T& x) { shape_of(x); };
template <class T>
concept HasLayout = std::derived_from<T, Found> && requires(const T& x) { layout_of(x); };

// Template arguments descend into modes: `size<0, 1>(x)` is the size of mode 1 of mode 0.
template <int... modes>
IntTuple get(const std::same_as<IntTuple> auto& tuple) {
  const IntTuple* part = &tuple;
  ((part = &(*part)[modes]), ...);
  return *part;
}
template <int... modes>
Layout layout(const HasLayout auto& x) {
  Layout part = layout_of(x);
  ((part = part.mode(modes)), ...);
  return part;
}
template <int... modes>
Layout get(const std::same_as<Layout> auto& x) {
  return layout<modes...>(x);
}
template <int... modes>
IntTuple shape(const HasShape auto& x) {
  return get<modes...>(shape_of(x));
}
template <int... modes>
IntTuple stride(const HasLayout auto& x) {
  return layout<modes...>(x).stride();
}
template <int... modes>
Int size(const HasShape auto& x) {
  return shape<modes...>(x).product();
}
template <int... modes>
Int cosize(const HasLayout auto& x) {
  return layout<modes...>(x).span();
}
template <int... modes>
int rank(const HasShape auto& x) {
  return shape<modes...>(x).rank();
}
template <int... modes>
int depth(const HasShape auto& x) {
  return shape<modes...>(x).depth();
}

/// These modes, in this order.
template <int... modes>
IntTuple select(const std::same_as<IntTuple> auto& tuple) {
  return make_shape(tuple[modes]...);
}
template <int... modes>
Layout select(const std::same_as<Layout> auto& x) {
  return detail::keeping_swizzle(x, Layout::of({x.plain().mode(modes)...}));
}
/// With one more mode, last or first.
KILN_API Layout append(const Layout& x, const Layout& mode);
KILN_API Layout prepend(const Layout& x, const Layout& mode);
/// Each leaf as a mode of its own.
inline Layout flatten(const Layout& x) {
  return detail::keeping_swizzle(x, Layout::from_leaves(x.leaves()));
}
/// Modes `begin` to `end - 1` become one.
template <int begin, int end, class T>
  requires std::derived_from<T, Found>
T group_modes(const T& x) {
  return group_modes(x, begin, end);
}

}  // namespace by_argument

}  // namespace kiln
