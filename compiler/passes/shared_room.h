#pragma once

#include "compiler/ir/dialect.h"

// Stages and the slices of stores grow into the shared memory that other tensors leave. To learn
// how much that is, a pass runs the later passes on a copy of its launch, and asks the allocator.
namespace kiln::ir {

/// On the buffer for a slice of a store: the fewest bytes that it could do with.
inline constexpr llvm::StringLiteral slice_attribute = "kiln.thinnest";

/// The bytes of a block that stay free.
struct SharedRoom {
  int64_t without_slices = 0, with_thinnest_slices = 0;
};

/// Of a copy of `launch` that goes through `prepare`, and then through the passes from `first` on.
SharedRoom measure_room(LaunchOp launch, void (*first)(LaunchOp),
                        function_ref<void(LaunchOp)> prepare = {});

}  // namespace kiln::ir
