#pragma once

#include "tools/kiln/bench/reference.h"

namespace kiln::bench {

/// Of `attention` without optional tensors, and of `attention_plain`.
Reference attention(const Problem& problem);

}  // namespace kiln::bench
