#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/api.h"

namespace kiln::detail {

/// The bytes of a shared library that $CXX builds from `source`, against Kiln's headers and
/// libraries. It comes from the disk cache while no file that the compiler read has changed.
KILN_API std::string build_library(const std::string& source,
                                   const std::vector<std::string>& flags);

/// Loads a library from its bytes, for good, and gives its `dlopen` handle. Errors use `name`.
KILN_API void* open_library(std::string_view bytes, const std::string& name);

/// Changes whenever the loaded library that holds `address` is built again.
KILN_API std::string identity_of_library(const void* address);

}  // namespace kiln::detail
