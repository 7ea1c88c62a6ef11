#include "runtime/safetensors.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "runtime/internal/files.h"
#include "runtime/internal/text.h"

// A file is the length of its header in 8 bytes, the header in JSON, and the tensors' bytes.
namespace kiln {
namespace {

using detail::refuse;
using Json = nlohmann::json;

constexpr uint64_t most_header_bytes = 100'000'000;

// In the order of DType.
constexpr std::array<std::string_view, 16> type_names = {
    "BOOL", "I8",  "I16",  "I32", "I64", "U8",  "U16",     "U32",
    "U64",  "F16", "BF16", "F32", "F64", "F32", "F8_E4M3", "F8_E5M2"};

std::string quoted_name(const std::string& text) {
  return Json(text.substr(0, 100)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::unique_ptr<std::istream> open_file(const std::string& path) {
  std::error_code problem;
  if (!std::filesystem::is_regular_file(path, problem))
    refuse(problem ? problem.message() : "it is not a regular file");
  auto stream = std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!*stream) refuse(detail::system_error_text());
  return stream;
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
  header.erase("__metadata__");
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

/// Negative if no file could hold it.
int64_t bytes_of(const HostTensor& tensor) {
  int64_t bytes = std::ranges::count(tensor.shape, 0) > 0 ? 0 : size_of(tensor.dtype);
  for (const int64_t extent : tensor.shape)
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return -1;
  return bytes;
}

}  // namespace

struct SafetensorsFile::Contents {
  std::unique_ptr<std::istream> stream;
  Json header;
  int64_t start, end;  // Of the tensors' bytes.
};

SafetensorsFile::SafetensorsFile(const std::string& path) : SafetensorsFile(open_file(path)) {}

SafetensorsFile::SafetensorsFile(std::unique_ptr<std::istream> stream) {
  const int64_t end = stream->seekg(0, std::ios::end).tellg();
  Json header = read_header(stream->seekg(0), end);
  const int64_t start = stream->tellg();
  contents_ =
      std::make_shared<Contents>(Contents{std::move(stream), std::move(header), start, end});
}

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> names;
  for (const auto& item : contents_->header.items()) names.push_back(item.key());
  return names;
}

HostTensor SafetensorsFile::read(const std::string& name) const {
  const auto& [stream, header, start, end] = *contents_;
  const auto entry = header.find(name);
  if (entry == header.end()) {
    refuse("it has no tensor ", quoted_name(name), " among its ", header.size(),
           header.empty() ? "" : ", such as " + quoted_name(header.begin().key()));
  }
  const auto type = entry->find("dtype");
  if (type == entry->end() || !type->is_string()) refuse("its header has no dtype for the tensor");
  const auto* known = std::ranges::find(type_names, type->get<std::string>());
  if (known == type_names.end()) refuse("Kiln has no dtype like ", quoted_name(*type));

  HostTensor tensor{static_cast<DType>(known - type_names.begin()), sizes_in(*entry, "shape")};
  const int64_t bytes = bytes_of(tensor);
  const std::vector<int64_t> offsets = sizes_in(*entry, "data_offsets");
  if (bytes < 0 || offsets.size() != 2 || offsets[1] - offsets[0] != bytes)
    refuse("the offsets of ", quoted_name(name), " do not fit its shape");
  if (offsets[1] > end - start) refuse("it is truncated, in ", quoted_name(name));
  tensor.bytes = read_bytes(stream->seekg(start + offsets[0]), bytes);
  if (tensor.dtype == boolean)
    for (char& flag : tensor.bytes) flag = static_cast<char>(flag != 0);
  return tensor;
}

std::string_view safetensors_name(DType dtype) { return type_names.at(static_cast<size_t>(dtype)); }

}  // namespace kiln
