#include "model.h"

#include <cmath>
#include <numeric>

namespace llama {
namespace {

using kiln::Array;
using kiln::bf16;
using kiln::Named;
using kiln::Stream;

constexpr int64_t page_size = 64;

Array rotation_table(kiln::Device& device, const Config& config, int64_t positions,
                     double (*wave)(double)) {
  std::vector<double> table;
  for (int64_t position = 0; position < positions; ++position) {
    for (const double frequency : config.frequencies)
      table.push_back(wave(static_cast<double>(position) * frequency));
  }
  return {device, kiln::f32, {positions, std::ssize(config.frequencies)}, table};
}

Array pages_in_order(kiln::Device& device, int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return {device, kiln::i32, {1, count}, numbers};
}

Array row_of(const Array& rows, int64_t index = 0) {
  const int64_t width = rows.shape()[1];
  return rows.strided({width}, {1}, index * width);
}

/// A projection starts to read its weights before the launch before it has ended.
kiln::TensorView settled(kiln::TensorView weight) {
  weight.settled = true;
  return weight;
}

}  // namespace

Model::Model(const kiln::Module& kernels, kiln::Device& device, const Config& config,
             const WeightSource& weights, int64_t capacity)
    : kernels_(kernels),
      device_(device),
      config_(config),
      capacity_((capacity + page_size - 1) / page_size * page_size),
      embeddings_(weights({{{"model.embed_tokens.weight", config.vocabulary}}, config.width})),
      last_norm_(weights({{{"model.norm.weight", config.width}}})),
      last_projection_(weights.tied
                           ? embeddings_
                           : weights({{{"lm_head.weight", config.vocabulary}}, config.width})),
      cos_(rotation_table(device, config, capacity_, std::cos)),
      sin_(rotation_table(device, config, capacity_, std::sin)),
      page_table_(pages_in_order(device, capacity_ / page_size)),
      text_(device, kiln::i64, {capacity_}),
      length_(device, kiln::i32, {1}),
      logits_(device, kiln::f32, {config.vocabulary}),
      workspace_(device, kiln::u8, {0}),
      prompt_(activations_for(0)),
      step_(activations_for(1)) {
  for (int64_t index = 0; index < config.layers; ++index)
    layers_.push_back(load_layer(weights, index));
  // With its own workspace, a captured step allocates nothing.
  const Array pages = pages_of(layers_[0].keys);
  const size_t bytes = kernels["attention_decode"].workspace_bytes(
      device, kiln::call_with(by_heads(step_.qkv), pages, pages, page_table_, length_));
  workspace_ = Array(device, kiln::u8, {static_cast<int64_t>(bytes)});
}

Model::Layer Model::load_layer(const WeightSource& weights, int64_t index) const {
  const Config& c = config_;
  const auto part = [&](const char* name, int64_t rows) {
    return Weight::Part{"model.layers." + std::to_string(index) + "." + name + ".weight", rows};
  };
  const auto cache = [&] {
    Array array(device_, bf16, {c.shared_heads, capacity_, c.head_size});
    device_.fill(array.view().data, 0, 2 * kiln::element_count(array), nullptr);
    return array;
  };
  const int64_t queries = c.heads * c.head_size, keys = c.shared_heads * c.head_size;
  return {
      weights({{part("input_layernorm", c.width)}}),
      weights({{part("self_attn.q_proj", queries), part("self_attn.k_proj", keys),
                part("self_attn.v_proj", keys)},
               c.width}),
      weights({{part("self_attn.o_proj", c.width)}, queries}),
      weights({{part("post_attention_layernorm", c.width)}}),
      weights({{part("mlp.gate_proj", c.hidden), part("mlp.up_proj", c.hidden)}, c.width, true}),
      weights({{part("mlp.down_proj", c.width)}, c.hidden}),
      cache(),
      cache()};
}

Model::Activations Model::activations_for(int64_t tokens) const {
  const Config& c = config_;
  const auto rows = [&](int64_t width) { return Array(device_, bf16, {tokens, width}); };
  return {rows(c.width),
          rows(c.width),
          rows(c.width),
          rows((c.heads + 2 * c.shared_heads) * c.head_size),
          rows(c.heads * c.head_size),
          rows(c.hidden)};
}

Array Model::by_heads(const Array& rows) const {
  const std::vector<int64_t> shape = rows.shape();
  return rows.strided({1, config_.heads, shape[0], config_.head_size},
                      {0, config_.head_size, shape[1], 1});
}

Array Model::pages_of(const Array& cache) const {
  const int64_t size = config_.head_size;
  return cache.strided({capacity_ / page_size, config_.shared_heads, page_size, size},
                       {page_size * size, capacity_ * size, size, 1});
}

Array Model::rotate(Stream stream, const Layer& layer, const Array& qkv) const {
  const int64_t tokens = qkv.shape()[0], width = qkv.shape()[1], size = config_.head_size;
  const Array heads = qkv.strided({tokens, width / size, size}, {width, size, 1});
  kernels_["rotate_and_cache"](stream, heads, cos_, sin_, length_, layer.keys, layer.values);
  return by_heads(qkv);
}

void Model::set_prompt(const std::vector<int64_t>& prompt) {
  const auto length = static_cast<int32_t>(prompt.size());
  device_.upload(text_.view().data, prompt.data(), prompt.size() * sizeof prompt[0]);
  device_.upload(length_.view().data, &length, sizeof length);
  if (prompt_.x.shape()[0] != length) prompt_ = activations_for(length);
}

void Model::prefill(Stream stream) const {
  const auto& [x, middle, normal, qkv, attended, gated] = prompt_;
  const kiln::Kernel &linear = kernels_["linear"], &normalize = kernels_["normalize"];
  const int64_t tokens = x.shape()[0], size = config_.head_size;
  const Named eps{"eps", config_.eps};
  const auto filled = [&](const Array& cache) {
    return cache.strided({1, config_.shared_heads, tokens, size}, {0, capacity_ * size, size, 1});
  };
  kernels_["embedding"](stream, text_.strided({tokens}, {1}), embeddings_, x);
  for (const Layer& layer : layers_) {
    normalize(stream, x, layer.attention_norm, normal, eps);
    linear(stream, normal, layer.qkv, qkv);
    kernels_["attention"](stream, rotate(stream, layer, qkv), filled(layer.keys),
                          filled(layer.values), by_heads(attended), Named{"causal", true});
    linear(stream, attended, layer.out, middle, Named{"residual", x});
    normalize(stream, middle, layer.mlp_norm, normal, eps);
    linear(stream, normal, layer.gate_up, gated, Named{"swiglu", true});
    linear(stream, gated, layer.down, x, Named{"residual", middle});
  }
  choose_next(stream, row_of(x, tokens - 1));
}

void Model::decode(Stream stream) const {
  const Array x = row_of(step_.x), middle = row_of(step_.middle), gated = row_of(step_.gated);
  const Array queries =
      step_.qkv.strided({config_.heads, config_.head_size}, {config_.head_size, 1});
  const kiln::Kernel& project = kernels_["project"];
  const Named eps{"eps", config_.eps};
  for (const Layer& layer : layers_) {
    kernels_["project_heads"](stream, x, settled(layer.qkv), settled(layer.attention_norm), cos_,
                              sin_, length_, layer.keys, layer.values, queries, eps);
    kernels_["attention_decode"](stream, by_heads(step_.qkv), pages_of(layer.keys),
                                 pages_of(layer.values), page_table_, length_,
                                 by_heads(step_.attended), workspace());
    project(stream, row_of(step_.attended), settled(layer.out), middle, Named{"residual", x});
    project(stream, middle, settled(layer.gate_up), gated, Named{"norm", settled(layer.mlp_norm)},
            eps, Named{"gated", true});
    project(stream, gated, settled(layer.down), x, Named{"residual", middle});
  }
  choose_next(stream, x);
}

void Model::choose_next(Stream stream, const Array& last_row) const {
  kernels_["project"](stream, last_row, settled(last_projection_), logits_,
                      Named{"norm", settled(last_norm_)}, Named{"eps", config_.eps},
                      Named{"to", kiln::f32});
  kernels_["choose_token"](stream, logits_, embeddings_, text_, length_, row_of(step_.x));
}

kiln::WorkspaceView Model::workspace() const {
  return {workspace_.view().data, static_cast<size_t>(kiln::element_count(workspace_))};
}

std::vector<int64_t> Model::text() const {
  return text_.strided({length_.integers()[0]}, {1}).integers();
}

int64_t Model::last_token() const {
  return text_.strided({1}, {1}, length_.integers()[0] - 1).integers()[0];
}

int64_t Model::weight_bytes() const {
  int64_t count = kiln::element_count(last_projection_);
  for (const Layer& layer : layers_) {
    for (const Array* weight : {&layer.qkv, &layer.out, &layer.gate_up, &layer.down})
      count += kiln::element_count(*weight);
  }
  return 2 * count;
}

}  // namespace llama
