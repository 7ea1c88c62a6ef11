#pragma once

#include <string>

#include "../../runtime/module.h"

namespace kiln {

/// The kernels of a bundle, or those that a C++ source file or a shared library `define`s at
/// namespace scope. A source file is compiled by $CXX, with the words of $KILN_CXXFLAGS, and is
/// compiled again only when it or a header changes. Loading runs the file's code.
KILN_API Module load_module(const std::string& path);
/// Likewise from the text of a source file. Its includes in quotes start at the working directory.
KILN_API Module load_source(const std::string& text);

namespace detail {
/// Throws, unless a library is being loaded: no exception may cross the loader, so `load_module`
/// then throws afterwards.
void refuse_definition(const std::string& message);
}  // namespace detail

}  // namespace kiln
