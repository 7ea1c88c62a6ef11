#pragma once

#include <string>

#include "runtime/kernel.h"

namespace kiln::cli {

/// JSON from which a program with only the driver API can launch the variant's cubin.
/// docs/bundle-format.md gives its fields.
std::string describe_launches(const Kernel& kernel, const detail::Variant& variant);

}  // namespace kiln::cli
