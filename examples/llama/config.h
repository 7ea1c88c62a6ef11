#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace llama {

/// What a checkpoint's config.json says.
struct Config {
  int64_t vocabulary = 0, width = 0, hidden = 0, layers = 0;
  int64_t heads = 0, shared_heads = 0, head_size = 0;
  float eps = 0;
  bool tied = false;                ///< The embeddings may also be the last projection.
  std::string weights_file;         ///< Empty for the usual names.
  std::vector<double> frequencies;  ///< RoPE's angle for each position, for each pair of elements.
};

/// Throws a `kiln::Error` for any model that this program would compute wrongly.
Config read_config(const std::string& folder);

/// The tokens that end a text, from generation_config.json, or else from config.json. Throws for a
/// setting under which greedy decoding would not take the likeliest token.
std::vector<int64_t> read_end_tokens(const std::string& folder);

}  // namespace llama
