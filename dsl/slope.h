#pragma once

#include "core/value.h"

namespace kiln {

/// Whether the trace shows that `logits` rise one for one with `scores`: they are the scores plus
/// terms that do not depend on them, except where a constant far below zero masks them.
KILN_API bool has_unit_slope(const Operand& logits, const Value& scores);

}  // namespace kiln
