#pragma once

#include "compiler/ir/dialect.h"
#include "mlir/Dialect/Math/IR/Math.h"

// What an operation of `arith` or `math` can ask for that those dialects have no word for.
namespace kiln::ir {

/// "nearest", "zero", "down", "up" or "approximate". Such an operation is not fused with another.
inline constexpr llvm::StringLiteral rounding_attribute = "kiln.rounding";
/// Subnormal operands and results count as zero.
inline constexpr llvm::StringLiteral flush_attribute = "kiln.flush_to_zero";
/// A conversion to fp8 gives the largest finite number where it would overflow.
inline constexpr llvm::StringLiteral saturate_attribute = "kiln.saturate";
/// On a multiplication: its second operand is nearly always 1, so a warp had better look first.
inline constexpr llvm::StringLiteral mostly_one_attribute = "kiln.mostly_one";
/// On pure inline PTX that reads the index of its thread or its block.
inline constexpr llvm::StringLiteral reads_place_attribute = "kiln.reads_place";

}  // namespace kiln::ir
