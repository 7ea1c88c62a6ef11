#pragma once

#include <string>
#include <vector>

#include "runtime/api.h"

namespace kiln::detail {

/// The bytes of a shared library that $CXX builds from the file `source`, against Kiln's headers
/// and libraries. It comes from the disk cache while no file that the compiler read has changed.
KILN_API std::string build_library(const std::string& source,
                                   const std::vector<std::string>& flags);
/// Likewise from the text of a source file, which errors call `name_of_text`.
KILN_API std::string build_library_from_text(const std::string& text);
inline constexpr const char* name_of_text = "<source>";

/// The folder that holds `kiln/kiln.h`, and that which holds Kiln's libraries.
KILN_API std::string header_folder();
KILN_API std::string library_folder();

}  // namespace kiln::detail
