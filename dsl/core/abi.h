#pragma once

#include <version>

#if defined(_LIBCPP_VERSION)
#define KILN_STANDARD_LIBRARY "libc++"
#elif defined(_GLIBCXX_DEBUG)
#define KILN_STANDARD_LIBRARY "libstdc++ in debug mode"
#elif _GLIBCXX_USE_CXX11_ABI
#define KILN_STANDARD_LIBRARY "libstdc++"
#else
#define KILN_STANDARD_LIBRARY "libstdc++ with old strings"
#endif

namespace kiln::detail {

/// Each library that defines kernels holds a copy, which is compared with Kiln's before any of its
/// code runs. Raise the number with a release that changes a public type or signature.
[[gnu::visibility("hidden")]] inline constexpr char abi_stamp[] =
    "kiln-abi 2 for " KILN_STANDARD_LIBRARY;

}  // namespace kiln::detail

#undef KILN_STANDARD_LIBRARY
