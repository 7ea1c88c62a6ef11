#pragma once

#include <functional>
#include <optional>

#include "../dsl/kiln.h"

// Attention as functions to call while tracing, for kernels that give it scores or masks of their
// own. docs/attention.md has examples.
namespace kiln::kernels {

/// Which scores are meant: scalars, or tiles that broadcast to the scores. Keys count from the
/// start of their sequence, and a query has the number of the key that it lines up with.
struct ScorePlace {
  Value sequence, head, query, key;
};

/// Keys from `begin` up to `end`. An undefined side has no limit.
struct KeyRange {
  Value begin, end;
};

struct AttentionOptions {
  bool causal = false;
  /// Whether the last query lines up with the last key. In PyTorch, the first ones line up.
  bool align_end = false;
  std::optional<double> scale;    ///< By default, one over the root of the head size.
  std::optional<int64_t> window;  ///< A query sees only the keys that are fewer places away.
  /// A logit for each head, which joins the softmax and has no value.
  std::optional<Tensor> sinks;
  /// Changes a tile of scaled f32 scores; minus infinity masks.
  std::function<Value(const Value& scores, const ScorePlace&)> score;
  /// The derivative of `score`, in place of the one that the backward pass derives.
  std::function<Value(const Value& scores, const ScorePlace&)> score_slope;
  /// The keys that a query sees; tiles of other keys are skipped. Neither side may fall as the
  /// query rises.
  std::function<KeyRange(const ScorePlace&)> keys;
  /// Where each packed sequence starts, and then where the last one ends. Tokens outside all
  /// sequences get zeros.
  std::optional<Tensor> query_starts, key_starts;
  /// Inputs that `score` loads from, and whose gradients the backward pass gives too, in f32.
  std::vector<Tensor> learned;
  /// A query sees no key that is more than so many places before it, or after it.
  std::optional<int64_t> reach_left, reach_right;
  /// Integers for each block of 128 queries by 128 keys, as [batch, heads, queries, keys], where
  /// the first two extents may be 1. A block with 0 is skipped, and one with 1 is seen whole. One
  /// with 2 + n is seen where `patterns[n]`, of [128, 128] bools, is true, or else where `mask` is.
  /// With packed sequences the first axis counts those, and each one's blocks begin at its start.
  std::optional<Tensor> blocks, patterns;
  std::function<Value(const ScorePlace&)> mask;
  /// More columns of q and k, in tensors of their own, as MLA's rotary parts are. `more_k` may have
  /// one head. Only the forward pass takes them.
  std::optional<Tensor> more_q, more_k;
};

struct Attended {
  Tensor out;
  std::optional<Tensor> lse;  ///< The log of each softmax's denominator.
};

/// Declares the outputs and launches. Tensors are [batch, heads, length, size], or if packed,
/// [tokens, heads, size].
KILN_API Attended attention(const Tensor& q, const Tensor& k, const Tensor& v,
                            const AttentionOptions& options = {}, bool lse = false);

/// Declares the gradients of q, k, v and the `learned` tensors as outputs, and launches.
KILN_API void attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k,
                                 const Tensor& v, const Tensor& out, const Tensor& lse,
                                 const AttentionOptions& options = {}, bool deterministic = false);

}  // namespace kiln::kernels
