#include "checkpoint.h"

#include <kiln/runtime/safetensors.h>

#include <map>
#include <random>
#include <set>

#include "json_file.h"

namespace llama {
namespace {

using kiln::bf16;
using kiln::Error;
using Shape = std::vector<int64_t>;

struct Entry {
  std::string path, name;
  kiln::SafetensorsFile file;
};
using Entries = std::multimap<std::string, Entry>;

/// A tensor's name means the same with and without the base model's prefix.
std::string key_of(const std::string& name) {
  constexpr std::string_view prefix = "model.";
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

void add_entries(const std::string& path, Entries& entries) {
  const kiln::SafetensorsFile file(path);
  for (const std::string& name : file.names())
    entries.emplace(key_of(name), Entry{path, name, file});
}

std::string in_same_folder(const std::string& name) {
  if (name.find('/') != std::string::npos) throw Error(name + " must be in the model's folder");
  return name;
}

/// As in transformers, the file that the config names comes first, then a whole file, then shards.
std::set<std::string> files_in(const std::string& folder, std::string chosen) {
  const auto has = [&](const std::string& name) {
    return std::filesystem::exists(folder + "/" + name);
  };
  if (has("adapter_config.json"))
    throw Error(folder + " has an adapter_config.json; merge the adapter into the weights first");
  const std::string whole = "model.safetensors", sharded = whole + ".index.json";
  if (chosen.empty()) chosen = !has(whole) && has(sharded) ? sharded : whole;
  if (!in_same_folder(chosen).ends_with(".index.json")) return {chosen};
  const std::string index = folder + "/" + chosen;
  return reading(index, [&] {
    std::set<std::string> names;
    const Json shards = read_object(index).at("weight_map");
    for (const std::string name : shards) names.insert(in_same_folder(name));
    return names;
  });
}

/// The tensor's elements, as bf16.
std::vector<uint16_t> elements_of(const Entry& entry, const Shape& shape) {
  const auto [dtype, found, bytes] = entry.file.read(entry.name);
  if (found != shape)
    throw Error("its shape is " + Json(found).dump() + ", but the config says " +
                Json(shape).dump());
  if (dtype != bf16 && dtype != kiln::f16 && dtype != kiln::f32)
    throw Error("its type " + std::string(kiln::name_of(dtype)) + " is not supported");
  const size_t size = kiln::size_of(dtype);
  std::vector<uint16_t> elements(bytes.size() / size);
  if (dtype == bf16) bytes.copy(reinterpret_cast<char*>(elements.data()), bytes.size());
  for (size_t i = 0; i < elements.size() && dtype != bf16; ++i)
    kiln::encode(bf16, kiln::decode(dtype, &bytes[i * size]), &elements[i]);
  return elements;
}

Shape shape_of(int64_t rows, int64_t columns) {
  return columns == 0 ? Shape{rows} : Shape{rows, columns};
}

int64_t rows_of(const Weight& weight) {
  int64_t rows = 0;
  for (const Weight::Part& part : weight.parts) rows += part.rows;
  return rows;
}

}  // namespace

WeightSource checkpoint_weights(const std::string& folder, const Config& config,
                                kiln::Device& device) {
  Entries entries;
  for (const std::string& name : files_in(folder, config.weights_file)) {
    const std::string path = folder + "/" + name;
    reading(path, [&] { add_entries(path, entries); });
  }
  // Tying only supplies whichever of the two is missing. A checkpoint that has both keeps both.
  if (config.tied && !entries.contains("embed_tokens.weight")) {
    while (auto node = entries.extract("lm_head.weight")) {
      node.key() = "embed_tokens.weight";
      entries.insert(std::move(node));
    }
  }
  const auto load = [entries, folder, &device](const Weight& weight) {
    std::vector<std::vector<uint16_t>> parts;
    for (const auto& [name, rows] : weight.parts) {
      const auto found = entries.find(key_of(name));
      if (found == entries.end()) throw Error(folder + " has no tensor " + name);
      if (entries.count(found->first) > 1) throw Error(folder + " has more than one " + name);
      const Shape shape = shape_of(rows, weight.columns);
      const Entry& entry = found->second;
      parts.push_back(reading(entry.path + ": " + name, [&] { return elements_of(entry, shape); }));
    }
    std::vector<uint16_t> joined;
    const size_t turns = weight.alternating ? weight.parts[0].rows : 1;
    for (size_t turn = 0; turn < turns; ++turn) {
      for (const std::vector<uint16_t>& part : parts) {
        const size_t share = part.size() / turns;
        joined.insert(joined.end(), part.data() + turn * share, part.data() + (turn + 1) * share);
      }
    }
    return kiln::Array::from_bytes(device, bf16, shape_of(rows_of(weight), weight.columns),
                                   std::as_bytes(std::span(joined)));
  };
  return {load, config.tied && !entries.contains("lm_head.weight")};
}

WeightSource random_weights(const Config& config, kiln::Device& device) {
  std::vector<float> values(1'000'003);  // A prime period, so that rows differ.
  std::mt19937 engine(values.size());
  std::normal_distribution<float> normal(0, 0.02F);
  for (float& value : values) value = normal(engine);
  const kiln::Array period(device, bf16, {std::ssize(values)}, values);
  const auto load = [period, &device](const Weight& weight) {
    if (weight.columns == 0) {
      return kiln::Array(device, bf16, {rows_of(weight)}, std::vector<float>(rows_of(weight), 1));
    }
    kiln::Array array(device, bf16, {rows_of(weight), weight.columns});
    auto* memory = static_cast<uint16_t*>(array.view().data);
    const int64_t count = kiln::element_count(array),
                  first = std::min(count, kiln::element_count(period));
    device.copy(memory, period.view().data, 2 * first);
    for (int64_t filled = first; filled < count; filled *= 2) {
      device.copy(memory + filled, memory, 2 * std::min(filled, count - filled));
    }
    return array;
  };
  return {load, config.tied};
}

}  // namespace llama
