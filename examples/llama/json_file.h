#pragma once

#include <kiln/runtime/error.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

namespace llama {

using Json = nlohmann::json;

inline Json parse_object(std::string_view text) {
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > 32) throw kiln::Error("its JSON is nested too deeply");
    return true;
  };
  Json json = Json::parse(text, limit_depth, false);
  if (!json.is_object()) throw kiln::Error("its JSON is damaged");
  return json;
}

inline Json read_object(const std::string& path) {
  std::ifstream file;
  if (std::filesystem::is_regular_file(path)) file.open(path);
  if (!file.is_open()) throw kiln::Error("it cannot be opened");
  return parse_object(std::string(std::istreambuf_iterator<char>(file), {}));
}

/// Runs `read`, and puts the file's name before whatever goes wrong.
template <class Read>
auto reading(const std::string& path, const Read& read) {
  try {
    return read();
  } catch (const std::exception& error) {
    throw kiln::Error(path + ": " + error.what());
  }
}

}  // namespace llama
