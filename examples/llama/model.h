#pragma once

#include <kiln/runtime/module.h>

#include "checkpoint.h"
#include "config.h"

namespace llama {

/// One sequence of up to `capacity` tokens. Each step chooses the likeliest next token and adds it
/// to the text, all on the device, so that steps can be queued or captured.
class Model {
 public:
  Model(const kiln::Module& kernels, kiln::Device& device, const Config& config,
        const WeightSource& weights, int64_t capacity);

  /// Starts again from `prompt`, whose tokens must be in the vocabulary, with room for one more.
  void set_prompt(const std::vector<int64_t>& prompt);
  /// Reads the whole prompt.
  void prefill(kiln::Stream stream) const;
  /// Reads the last token.
  void decode(kiln::Stream stream) const;

  /// These three wait for the device. The logits are those that chose the last token.
  std::vector<int64_t> text() const;
  int64_t last_token() const;
  std::vector<float> logits() const { return logits_.floats(); }
  /// How much of the weights one step of decoding reads.
  int64_t weight_bytes() const;

 private:
  struct Layer {
    kiln::Array attention_norm, qkv, out, mlp_norm, gate_up, down;
    kiln::Array keys, values;  ///< [heads, capacity, size]
  };
  /// For some number of tokens, a row each.
  struct Activations {
    kiln::Array x, middle, normal, qkv, attended, gated;
  };

  Layer load_layer(const WeightSource& weights, int64_t index) const;
  Activations activations_for(int64_t tokens) const;
  /// Gives the queries, as [1, heads, tokens, size].
  kiln::Array rotate(kiln::Stream stream, const Layer& layer, const kiln::Array& qkv) const;
  kiln::Array by_heads(const kiln::Array& rows) const;
  kiln::Array pages_of(const kiln::Array& cache) const;
  void choose_next(kiln::Stream stream, const kiln::Array& last_row) const;
  kiln::WorkspaceView workspace() const;

  const kiln::Module& kernels_;
  kiln::Device& device_;
  Config config_;
  int64_t capacity_;
  kiln::Array embeddings_, last_norm_, last_projection_, cos_, sin_, page_table_;
  kiln::Array text_, length_, logits_, workspace_;
  Activations prompt_, step_;
  std::vector<Layer> layers_;
};

}  // namespace llama
