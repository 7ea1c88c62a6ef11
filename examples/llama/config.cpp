#include "config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "json_file.h"

namespace llama {
namespace {

using kiln::Error;

void expect(const Json& json, const char* key, const Json& wanted) {
  if (json.value(key, wanted) == wanted) return;
  throw Error(std::string(key) + " is " + json[key].dump() + "; only " + wanted.dump() +
              " is supported");
}

int64_t size_in(const Json& json, const char* key, int64_t fallback = 0) {
  const Json value = json.value(key, Json());
  const int64_t size = value.is_null()             ? fallback
                       : value.is_number_integer() ? value.get<int64_t>()
                                                   : 0;
  if (size < 1 || size > 1 << 20) throw Error(std::string(key) + " must be from 1 to 2^20");
  return size;
}

std::vector<double> frequencies_in(const Json& json, int64_t head_size) {
  Json rope = json.value("rope_parameters", json.value("rope_scaling", Json()));
  if (rope.is_null()) rope = Json::object();
  const double base = rope.value("rope_theta", json.value("rope_theta", 10000.0));
  const std::string kind = rope.value("rope_type", rope.value("type", "default"));
  if (kind != "default" && kind != "llama3")
    throw Error("RoPE of type " + Json(kind).dump() + " is not supported");
  std::vector<double> frequencies;
  for (int64_t i = 0; i < head_size; i += 2) {
    double frequency = std::pow(base, -static_cast<double>(i) / static_cast<double>(head_size));
    if (kind == "llama3") {
      // Slow rotations are stretched by `factor`, fast ones are kept, and those between are
      // blended.
      const double low = rope.at("low_freq_factor"), high = rope.at("high_freq_factor");
      const double context = rope.at("original_max_position_embeddings"),
                   factor = rope.at("factor");
      const double turns = context * frequency / (2 * std::numbers::pi);
      frequency *= std::lerp(1 / factor, 1.0, std::clamp((turns - low) / (high - low), 0.0, 1.0));
    }
    if (!std::isfinite(frequency)) throw Error("RoPE's settings give no finite frequencies");
    frequencies.push_back(frequency);
  }
  return frequencies;
}

Config config_in(const Json& json) {
  if (!json.contains("model_type")) throw Error("it has no model_type");
  expect(json, "model_type", "llama");
  expect(json, "hidden_act", "silu");
  expect(json, "attention_bias", false);
  expect(json, "mlp_bias", false);
  Config config{size_in(json, "vocab_size"), size_in(json, "hidden_size"),
                size_in(json, "intermediate_size"), size_in(json, "num_hidden_layers"),
                size_in(json, "num_attention_heads")};
  config.shared_heads = size_in(json, "num_key_value_heads", config.heads);
  config.head_size = size_in(json, "head_dim", config.width / config.heads);
  if (config.head_size != 64 && config.head_size != 128)
    throw Error("only heads of 64 and 128 are supported");
  if (config.heads % config.shared_heads != 0)
    throw Error("num_key_value_heads must divide num_attention_heads");
  if (config.width % 8 != 0 || config.hidden % 8 != 0)
    throw Error("hidden_size and intermediate_size must be multiples of 8");
  config.eps = json.value("rms_norm_eps", 1e-6F);
  if (config.eps < 0) throw Error("rms_norm_eps must not be negative");
  config.tied = json.value("tie_word_embeddings", false);
  config.frequencies = frequencies_in(json, config.head_size);
  return config;
}

}  // namespace

Config read_config(const std::string& folder) {
  const std::string path = folder + "/config.json";
  return reading(path, [&] { return config_in(read_object(path)); });
}

}  // namespace llama
