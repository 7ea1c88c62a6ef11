#include "config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "json_file.h"

namespace llama {
namespace {

using kiln::Error;

/// As in transformers, null stands for the default.
Json setting(const Json& json, const char* key, const Json& fallback = {}) {
  return json.contains(key) && !json[key].is_null() ? json[key] : fallback;
}

void expect(const Json& json, const char* key, const Json& wanted, const char* advice = "") {
  const Json value = setting(json, key, wanted);
  if (value == wanted || (wanted.is_null() && value.empty())) return;
  if (wanted.is_null()) throw Error(std::string(key) + " is not supported" + advice);
  throw Error(std::string(key) + " is " + value.dump() + "; only " + wanted.dump() +
              " is supported" + advice);
}

int64_t size_in(const Json& json, const char* key, int64_t fallback) {
  const Json value = setting(json, key, fallback);
  const int64_t size = value.is_number_integer() ? value.get<int64_t>() : 0;
  if (size < 1 || size > 1 << 20) throw Error(std::string(key) + " must be from 1 to 2^20");
  return size;
}

double number_in(const Json& json, const char* key, const Json& fallback = {}) {
  const Json value = setting(json, key, fallback);
  if (!value.is_number()) throw Error(std::string(key) + " must be a number");
  return value;
}

/// The older spelling wins, unless it is empty.
Json rope_settings(const Json& json) {
  Json rope = setting(json, "rope_scaling");
  if (rope.empty()) rope = setting(json, "rope_parameters", Json::object());
  if (!rope.is_object() || std::ranges::any_of(rope, &Json::is_object))
    throw Error("RoPE's settings must be one object, for all layers");
  return rope;
}

std::vector<double> frequencies_in(const Json& json, int64_t head_size) {
  const Json rope = rope_settings(json);
  for (const Json* place : {&json, &rope}) expect(*place, "partial_rotary_factor", 1);
  const double base = number_in(rope, "rope_theta", setting(json, "rope_theta", 10000));
  const Json kind = setting(rope, "rope_type", setting(rope, "type", "default"));
  if (kind != "default" && kind != "linear" && kind != "llama3")
    throw Error("RoPE of type " + kind.dump() + " is not supported");
  const double factor = kind == "default" ? 1 : number_in(rope, "factor");
  std::vector<double> frequencies;
  for (int64_t i = 0; i < head_size; i += 2) {
    const double frequency =
        std::pow(base, -static_cast<double>(i) / static_cast<double>(head_size));
    double kept = 0;
    if (kind == "llama3") {
      // Slow rotations are stretched by `factor`, fast ones are kept, and those between are
      // blended.
      const double low = number_in(rope, "low_freq_factor"),
                   high = number_in(rope, "high_freq_factor");
      if (low <= 0 || high < low)
        throw Error("low_freq_factor must be above 0, and at most high_freq_factor");
      const char* key = "original_max_position_embeddings";
      const double context =
          number_in(json, key, setting(rope, key, setting(json, "max_position_embeddings", 2048)));
      const double turns = context * frequency / (2 * std::numbers::pi);
      kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    }
    frequencies.push_back(frequency * std::lerp(1 / factor, 1.0, kept));
    if (!std::isfinite(frequencies.back()))
      throw Error("RoPE's settings give no finite frequencies");
  }
  return frequencies;
}

/// Refuses the settings with which transformers computes another model.
void check_architecture(const Json& json) {
  if (setting(json, "model_type").is_null()) throw Error("it has no model_type");
  expect(json, "model_type", "llama");
  if (setting(json, "hidden_act") != "swish") expect(json, "hidden_act", "silu");
  expect(json, "attention_bias", false);
  expect(json, "mlp_bias", false);
  expect(json, "is_causal", true);
  expect(json, "num_kv_shared_layers", 0);
  // A window changes no mask of a Llama, but makes its cache forget.
  for (const char* key : {"sliding_window", "attention_chunk_size", "quantization_config",
                          "per_layer_config", "configuration_files"})
    expect(json, key, nullptr);
  for (const Json& type : setting(json, "layer_types"))
    if (type != "full_attention") throw Error("layer_types must all be \"full_attention\"");
}

Config config_in(const Json& json) {
  check_architecture(json);
  // The defaults are those of transformers.
  Config config{size_in(json, "vocab_size", 32000), size_in(json, "hidden_size", 4096),
                size_in(json, "intermediate_size", 11008), size_in(json, "num_hidden_layers", 32),
                size_in(json, "num_attention_heads", 32)};
  config.shared_heads = size_in(json, "num_key_value_heads", config.heads);
  config.head_size = size_in(json, "head_dim", config.width / config.heads);
  if (config.head_size != 64 && config.head_size != 128)
    throw Error("only heads of 64 and 128 are supported");
  if (config.heads % config.shared_heads != 0)
    throw Error("num_key_value_heads must divide num_attention_heads");
  if (config.width % 8 != 0 || config.hidden % 8 != 0)
    throw Error("hidden_size and intermediate_size must be multiples of 8");
  config.eps = static_cast<float>(number_in(json, "rms_norm_eps", 1e-6));
  if (config.eps < 0) throw Error("rms_norm_eps must not be negative");
  const Json tied = setting(json, "tie_word_embeddings", false);
  if (!tied.is_boolean()) throw Error("tie_word_embeddings must be true or false");
  config.tied = tied;
  const Json file = setting(json, "transformers_weights", "");
  if (!file.is_string()) throw Error("transformers_weights must name a file");
  config.weights_file = file;
  config.frequencies = frequencies_in(json, config.head_size);
  return config;
}

std::vector<int64_t> end_tokens_in(const Json& json) {
  const char* advice = "; --ignore-generation-config decodes without it";
  for (const char* key :
       {"repetition_penalty", "encoder_repetition_penalty", "num_beams", "guidance_scale"})
    expect(json, key, 1, advice);
  for (const char* key : {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length",
                          "min_new_tokens", "penalty_alpha"})
    expect(json, key, 0, advice);
  for (const char* key :
       {"bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias",
        "forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "stop_strings",
        "exponential_decay_length_penalty", "watermarking_config", "dola_layers"})
    expect(json, key, nullptr, advice);
  std::vector<int64_t> tokens;
  // A lone number iterates as a list of one.
  for (const Json& token : setting(json, "eos_token_id")) {
    if (!token.is_number_integer()) throw Error("eos_token_id must be a token or a list of them");
    tokens.push_back(token);
  }
  return tokens;
}

}  // namespace

Config read_config(const std::string& folder) {
  const std::string path = folder + "/config.json";
  return reading(path, [&] { return config_in(read_object(path)); });
}

std::vector<int64_t> read_end_tokens(const std::string& folder) {
  std::string path = folder + "/generation_config.json";
  if (!std::filesystem::exists(path)) path = folder + "/config.json";
  return reading(path, [&] { return end_tokens_in(read_object(path)); });
}

}  // namespace llama
