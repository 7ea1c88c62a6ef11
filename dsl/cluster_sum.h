#pragma once

#include <functional>

#include "core/value.h"

namespace kiln {

/// Adds up the [rows, columns] tiles that the blocks of a cluster pass, in the order of their
/// ranks. Each block sends the others their columns through shared memory, and `use` gets the sum
/// of its own, with the first of them. Columns are shared out in eights, so some blocks may get
/// none.
///
/// It cannot be in a loop, or in a role with copies. The tile has 32-bit elements, and a multiple
/// of 16 rows for each warp, as an accumulator of tensor cores does.
KILN_API void sum_over_cluster(
    const Operand& tile, const std::function<void(const Value& sum, const Value& first)>& use);

/// The shared memory that it takes in each of `blocks`.
KILN_API int64_t cluster_sum_bytes(int64_t rows, int64_t columns, int blocks);

}  // namespace kiln
