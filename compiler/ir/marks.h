#pragma once

#include "llvm/ADT/StringRef.h"

// What the tracer or a pass can note on an operation.
namespace kiln::ir {

/// Marks the barriers and PTX with which a building block passes data between blocks through shared
/// memory of its own. They order nothing else and count no threads, so a producer may be added.
inline constexpr llvm::StringLiteral exchange_attribute = "kiln.exchange";
/// On an independent loop whose iterations other blocks might have run instead, so that none can
/// read what another writes.
inline constexpr llvm::StringLiteral unordered_attribute = "kiln.unordered";
/// On an arrival in another block, and on the wait for it: they order threads' writes too.
inline constexpr llvm::StringLiteral publishes_attribute = "kiln.publishes";
/// On a copy to shared memory that has zeros already where rows past the tensor's end would go.
inline constexpr llvm::StringLiteral unpadded_attribute = "kiln.unpadded";

}  // namespace kiln::ir
