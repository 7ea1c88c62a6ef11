#pragma once

#include <optional>
#include <string_view>

#include "value.h"

namespace kiln {

/// An integer that `tune` may choose. It is the stored winner's value for calls of this size, or
/// else `untuned`, which need not be a candidate and is by default the first. Every value must give
/// the same result; `require` rules out combinations that cannot. One name has one value a trace.
KILN_API int64_t tunable(std::string_view name, const std::vector<int64_t>& candidates,
                         std::optional<int64_t> untuned = {}, Location where = Location::current());

}  // namespace kiln
