#pragma once

#include "runtime/pairing.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/inputs.h"

namespace kiln::cli {

/// The backward kernel of the kernel that `name` means. Throws if it has none.
const Kernel& backward_of(const Catalog& kernels, const std::string& name);

/// The call of `backward` that follows a forward call on `inputs`, and wants every gradient.
std::vector<Named> backward_arguments(const Kernel& forward, const Kernel& backward,
                                      const std::vector<Input>& inputs,
                                      const std::vector<TensorView>& outputs,
                                      const std::vector<TensorView>& grads);

}  // namespace kiln::cli
