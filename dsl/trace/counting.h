#pragma once

#include "dsl/core/value.h"

namespace kiln::detail {

/// Turns `range(begin, end, step)` into a loop that counts upward and cannot overflow. Gives that
/// loop's begin, end and step, and then an offset and a scale: the author's index is
/// `offset + counter * scale`.
Values counting_loop(const Value& begin, const Value& end, const Value& step);

}  // namespace kiln::detail
