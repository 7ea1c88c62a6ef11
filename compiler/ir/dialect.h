#pragma once

#include "compiler/ir/digit.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

// Generated from types.td and ops.td, in the order in which they depend on each other.
// clang-format off
#include "kiln-dialect.h.inc"
#include "kiln-enums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "kiln-attributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "kiln-types.h.inc"
#define GET_OP_CLASSES
#include "kiln-ops.h.inc"
// clang-format on

namespace kiln::ir {

// Declared one by one where the language has a name of its own in `kiln`.
using llvm::cast;
using llvm::dyn_cast;
using llvm::isa;
using mlir::Location;
using mlir::Value;
using namespace mlir;

}  // namespace kiln::ir
