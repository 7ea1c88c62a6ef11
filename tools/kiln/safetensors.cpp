#include "tools/kiln/safetensors.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "runtime/internal/files.h"
#include "runtime/internal/text.h"

// A file is the length of its header in 8 bytes, the header in JSON, and the tensors' bytes.
namespace kiln::cli {
namespace {

using detail::refuse;
using Json = nlohmann::json;

constexpr uint64_t most_header_bytes = 100'000'000;
constexpr const char* metadata = "__metadata__";

// In the order of DType.
constexpr std::array<std::string_view, 16> type_names = {
    "BOOL", "I8",  "I16",  "I32", "I64", "U8",  "U16",     "U32",
    "U64",  "F16", "BF16", "F32", "F64", "F32", "F8_E4M3", "F8_E5M2"};

std::string quoted_name(const std::string& text) {
  return Json(text.substr(0, 100)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string read_bytes(std::istream& stream, uint64_t count) {
  std::string bytes(count, '\0');
  if (!stream.read(bytes.data(), static_cast<std::streamsize>(count))) refuse("it is truncated");
  return bytes;
}

Json read_header(std::istream& stream, uint64_t file_bytes) {
  uint64_t length = 0;
  read_bytes(stream, sizeof length).copy(reinterpret_cast<char*>(&length), sizeof length);
  if (length > most_header_bytes || stream.peek() != '{') refuse("it is not a safetensors file");
  if (length > file_bytes - sizeof length) refuse("it is truncated, in its header");
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > 8) refuse("its header is nested too deeply");
    return true;
  };
  Json header = Json::parse(read_bytes(stream, length), limit_depth, false);
  if (!header.is_object()) refuse("its header is damaged");
  header.erase(metadata);
  return header;
}

std::vector<int64_t> sizes_in(const Json& entry, const char* key) {
  const auto is_size = [](const Json& n) {
    return n.is_number_unsigned() && n.get<uint64_t>() <= INT64_MAX;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size))
    refuse("its header has no valid ", key, " for the tensor");
  return list->get<std::vector<int64_t>>();
}

}  // namespace

std::optional<TensorInFile> TensorInFile::from(const std::string& word) {
  constexpr std::string_view suffix = ".safetensors";
  if (const size_t at = word.find(".safetensors:"); at != std::string::npos)
    return TensorInFile{word.substr(0, at + suffix.size()), word.substr(at + suffix.size() + 1)};
  return word.ends_with(suffix) ? std::optional(TensorInFile{word}) : std::nullopt;
}

HostTensor parse_safetensors(std::istream& stream, const std::optional<std::string>& name,
                             const std::string& fallback) {
  const int64_t file_bytes = stream.seekg(0, std::ios::end).tellg();
  const Json header = read_header(stream.seekg(0), file_bytes);
  const int64_t start = stream.tellg();
  const std::string wanted = name.value_or(fallback);
  const auto entry = !name && header.size() == 1 ? header.begin() : header.find(wanted);
  if (entry == header.end()) {
    refuse("it has no tensor ", quoted_name(wanted), " among its ", header.size(),
           header.empty() ? "" : "; name one after a colon, such as ",
           header.empty() ? "" : quoted_name(header.begin().key()));
  }
  const auto type = entry->find("dtype");
  if (type == entry->end() || !type->is_string()) refuse("its header has no dtype for the tensor");
  const auto* known = std::ranges::find(type_names, type->get<std::string>());
  if (known == type_names.end()) refuse("Kiln has no dtype like ", quoted_name(*type));

  HostTensor tensor{static_cast<DType>(known - type_names.begin()), sizes_in(*entry, "shape")};
  const int64_t bytes = element_count(tensor.shape) * size_of(tensor.dtype);
  const std::vector<int64_t> offsets = sizes_in(*entry, "data_offsets");
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes)
    refuse("the offsets of ", quoted_name(entry.key()), " do not fit its shape");
  if (offsets[1] > file_bytes - start) refuse("it is truncated, in ", quoted_name(entry.key()));
  tensor.bytes = read_bytes(stream.seekg(start + offsets[0]), bytes);
  if (tensor.dtype == boolean)
    for (char& flag : tensor.bytes) flag = static_cast<char>(flag != 0);
  return tensor;
}

HostTensor read_safetensors(const TensorInFile& place, const std::string& fallback) try {
  std::error_code problem;
  if (!std::filesystem::is_regular_file(place.path, problem))
    refuse(problem ? problem.message() : "it is not a regular file");
  std::ifstream stream(place.path, std::ios::binary);
  if (!stream) refuse(detail::system_error_text());
  return parse_safetensors(stream, place.name, fallback);
} catch (const Error& error) {
  refuse("cannot read ", place.path, ": ", error.what());
}

void check_nothing_is_lost(const std::string& path, const NamedTensors& tensors) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return;
  std::ifstream stream(path, std::ios::binary);
  Json header;
  try {
    header = read_header(stream, std::filesystem::file_size(path, absent));
  } catch (const Error&) {
    return;
  }
  for (const auto& [name, tensor] : tensors) header.erase(name);
  if (!header.empty())
    refuse("writing ", path, " would lose its tensor ", quoted_name(header.begin().key()));
}

std::string format_safetensors(NamedTensors tensors) {
  // The format allows no gaps, so the widest elements go first to keep all of them aligned.
  std::ranges::sort(tensors, std::greater(),
                    [](const auto& named) { return size_of(named.second.dtype); });
  Json header = Json::object();
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    if (name == metadata || header.contains(name))
      refuse("the name ", quoted_name(name), " is taken already in its safetensors file");
    header[name] = {{"dtype", type_names.at(static_cast<size_t>(tensor.dtype))},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  for (const auto& [name, tensor] : tensors) text += tensor.bytes;
  return text;
}

}  // namespace kiln::cli
