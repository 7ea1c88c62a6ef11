#pragma once

#include <cstddef>

// Declares an overload that catches a common mistake, so that the C++ compiler's first line of
// errors gives the advice. The overload is a template, so a real one wins any tie with it.
#ifdef __clang__
#define KILN_MISTAKE(advice, ...) \
  template <class = void>         \
  __attribute__((unavailable(advice))) __VA_ARGS__
#else
// GCC prints a deleted function's template arguments, but not its attributes.
#define KILN_MISTAKE(advice, ...)                \
  template <::kiln::detail::Advice fix = advice> \
  __VA_ARGS__ = delete
#endif

/// For a function that takes a tile's extents, and was given a `Value`.
#define KILN_RUN_TIME_EXTENT(...)                                                         \
  KILN_MISTAKE(                                                                           \
      "the extents of a tile are C++ integers; for a size that only the call knows, use " \
      "choose_extent(size, limit), or loop over fixed tiles with `range`",                \
      __VA_ARGS__)

namespace kiln::detail {

template <size_t size>
struct Advice {
  constexpr Advice(const char (&words)[size]) {
    for (size_t i = 0; i < size; ++i) text[i] = words[i];
  }
  char text[size];
};

/// A parameter that takes any argument, but worse than a real overload does.
struct Anything {
  template <class T>
  Anything(const T&);
};

}  // namespace kiln::detail
