#pragma once

#include "runtime/device.h"
#include "tools/kiln/bench/reference.h"

// Both throw an `Error` that shows the first wrong element. Tensors are row-major.
namespace kiln::bench {

/// Checks runs of elements at the start, at the end and at random places.
void check_samples(Device& device, const TensorView& tensor, int output,
                   const Reference& reference);

/// Checks every element against the same output of `peer`, allowing for another order of sums.
void check_equal(Device& device, const TensorView& ours, const TensorView& theirs,
                 const std::string& peer);

}  // namespace kiln::bench
