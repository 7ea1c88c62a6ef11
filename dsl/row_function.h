#pragma once

#include "rows.h"

// What a function of rows needs beyond the tile language. Each also works on a tile in any launch,
// whose rows are its last axis. `kiln.h` leaves them out, since programs give kernels these names.
namespace kiln {

/// The extent of the last axis. In a row function, only the call knows it.
KILN_API Value row_length(const Operand& x);
/// Of floats, in f32 or f64.
KILN_API Value mean(const Operand& x, const Axes& axes = {}, ReduceOptions options = {});
/// Each row's softmax is exp(x - top) / total. `top` has no gradient.
KILN_API Normalizer normalizer(const Operand& x, MathOptions math = {});
/// Of each row, which keeps extent 1.
KILN_API Value logsumexp(const Operand& x, MathOptions math = {});
/// Each row's element at `column`, or 0 if it has none. The row keeps extent 1.
KILN_API Value pick(const Operand& x, const Operand& column);

}  // namespace kiln
