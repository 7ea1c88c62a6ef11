#pragma once

#include "../dsl/kiln.h"

namespace kiln::kernels {

/// Launches `outputs = function(inputs)`, element by element, so any chain of operations is fused
/// by writing it in one function. Inputs broadcast to the outputs' shape, and results are cast to
/// the outputs' types. Any strides are right, and permuted ones are fast too.
KILN_API void map_elements(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                           const std::function<Values(const Values&)>& function,
                           Location where = Location::current());

}  // namespace kiln::kernels
