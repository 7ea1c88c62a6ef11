#pragma once

#include <kiln/runtime/array.h>

#include <functional>
#include <string>
#include <vector>

#include "config.h"

namespace llama {

/// One bf16 array on the device, from the checkpoint's tensors, which are stacked.
struct Weight {
  struct Part {
    std::string name;
    int64_t rows;
  };

  std::vector<Part> parts;
  int64_t columns = 0;       ///< 0 for a vector.
  bool alternating = false;  ///< The parts' rows take turns.
};

struct WeightSource {
  std::function<kiln::Array(const Weight&)> load;
  bool tied = false;  ///< The embeddings are also the last projection.

  kiln::Array operator()(const Weight& weight) const { return load(weight); }
};

/// From the folder's model.safetensors, or from the shards that its index names.
WeightSource checkpoint_weights(const std::string& folder, const Config& config,
                                kiln::Device& device);
/// For timing a model of which only the sizes are at hand.
WeightSource random_weights(const Config& config, kiln::Device& device);

}  // namespace llama
