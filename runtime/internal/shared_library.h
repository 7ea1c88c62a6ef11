#pragma once

#include <string>
#include <string_view>

#include "runtime/api.h"

namespace kiln::detail {

/// The file of the loaded library that holds `address`.
std::string path_of_library(const void* address);

/// Loads a library from its bytes, for good, and gives its `dlopen` handle. Errors use `name`.
KILN_API void* open_library(std::string_view bytes, const std::string& name);

/// Changes whenever the loaded library that holds `address` is built again.
KILN_API std::string identity_of_library(const void* address);

}  // namespace kiln::detail
