#pragma once

#include "tools/kiln/inputs.h"

namespace kiln::cli {

/// Like `run_call`, for a GPU, which does not notice by itself that an output is left unwritten.
/// The kernel may run twice. `inputs` are dense, and on the device.
std::vector<Array> run_and_check_written(const Kernel& kernel, Device& device,
                                         const std::vector<Input>& inputs);

}  // namespace kiln::cli
