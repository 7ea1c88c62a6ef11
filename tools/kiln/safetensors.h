#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tools/kiln/npy.h"

namespace kiln::cli {

/// A word of the form FILE.safetensors or FILE.safetensors:NAME.
struct TensorInFile {
  std::string path;
  std::optional<std::string> name;

  static std::optional<TensorInFile> from(const std::string& word);
};

/// Reads one tensor, and none of the others' bytes. With no name, it is the file's only tensor, or
/// else the one called `fallback`.
HostTensor read_safetensors(const TensorInFile& place, const std::string& fallback);

using NamedTensors = std::vector<std::pair<std::string, HostTensor>>;
/// Throws if there is a file at `path` with other tensors, since a file is always written whole.
void check_nothing_is_lost(const std::string& path, const NamedTensors& tensors);
std::string format_safetensors(NamedTensors tensors);

}  // namespace kiln::cli
