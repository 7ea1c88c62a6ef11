#pragma once

#include <string_view>

namespace kiln::cuda {

/// Where PTX needs a later version than its target does, this comment follows the `.version`
/// directive, and goes on with the author's line and the feature.
inline constexpr std::string_view ptx_version_note = "// for ";

/// Refuses PTX that is newer than the driver's compiler. `driver_version` is 12020 for CUDA 12.2.
void check_ptx_version(std::string_view ptx, std::string_view entry, int driver_version);

}  // namespace kiln::cuda
