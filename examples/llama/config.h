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
  bool tied = false;                ///< The embeddings are also the last projection.
  std::vector<double> frequencies;  ///< RoPE's angle for each position, for each pair of elements.
};

/// Throws a `kiln::Error` for any model that this program would compute wrongly.
Config read_config(const std::string& folder);

}  // namespace llama
