#include "tools/kiln/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/internal/text.h"

namespace kiln::cli {
namespace {

using detail::refuse;
using Json = nlohmann::json;

std::string to_text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::optional<TensorInFile> TensorInFile::from(const std::string& word) {
  constexpr std::string_view suffix = ".safetensors";
  if (const size_t at = word.find(".safetensors:"); at != std::string::npos)
    return TensorInFile{word.substr(0, at + suffix.size()), word.substr(at + suffix.size() + 1)};
  return word.ends_with(suffix) ? std::optional(TensorInFile{word}) : std::nullopt;
}

HostTensor read_safetensors(const TensorInFile& place, const std::string& fallback) try {
  const SafetensorsFile file(place.path);
  const std::vector<std::string> names = file.names();
  if (!place.name && names.size() > 1 && std::ranges::count(names, fallback) == 0) {
    refuse("it has no tensor ", to_text(fallback), " among its ", names.size(),
           "; name one after a colon, such as ", to_text(names[0].substr(0, 100)));
  }
  HostTensor tensor = file.read(place.name.value_or(names.size() == 1 ? names[0] : fallback));
  element_count(tensor.shape);  // Holds it to the limits of a call.
  return tensor;
} catch (const Error& error) {
  refuse("cannot read ", place.path, ": ", error.what());
}

void check_nothing_is_lost(const std::string& path, const NamedTensors& tensors) {
  std::vector<std::string> names;
  try {
    names = SafetensorsFile(path).names();
  } catch (const Error&) {
    return;
  }
  for (const auto& [name, tensor] : tensors) std::erase(names, name);
  if (!names.empty())
    refuse("writing ", path, " would lose its tensor ", to_text(names[0].substr(0, 100)));
}

std::string format_safetensors(NamedTensors tensors) {
  // The format allows no gaps, so the widest elements go first to keep all of them aligned.
  std::ranges::sort(tensors, std::greater(),
                    [](const auto& named) { return size_of(named.second.dtype); });
  Json header = Json::object();
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    if (name == "__metadata__" || header.contains(name))
      refuse("the name ", to_text(name), " is taken already in its safetensors file");
    header[name] = {{"dtype", safetensors_name(tensor.dtype)},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string text = to_text(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  for (const auto& [name, tensor] : tensors) text += tensor.bytes;
  return text;
}

}  // namespace kiln::cli
