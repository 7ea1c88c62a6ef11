#pragma once

#include "kiln/compiler/ir/dialect.h"

namespace kiln::ir {

/// On a loop whose product reads registers and runs on into the next trip.
inline constexpr llvm::StringLiteral paired_trips_attribute = "kiln.paired_trips";

/// Unrolls a loop by two, so that a trip's operands get other registers than those that the last
/// trip's product is still reading.
void pair_trips(scf::ForOp loop);

}  // namespace kiln::ir
