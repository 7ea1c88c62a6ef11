#pragma once

#include "kernels/recurrent/sequences.h"

namespace kiln::kernels {

/// Linear attention. Each head has a state S of [value size, key size], and for each token:
///
///   S = exp(g) S
///   S = S + beta (v - S k) k'     or without `erases`, S + beta v k'
///   out = scale S q + skip v
///
/// q and k are [batch, length, key heads, key size]; v is [batch, length, heads, value size], whose
/// neighbouring heads share a key head; and the gates are [batch, length, heads].
struct Recurrence {
  /// The inputs, or their gradients. An undefined tensor is absent, or is not wanted.
  struct Tensors {
    Tensor q, k, v, g, beta, skip;
    Tensor initial;  ///< The states, as [sequences, heads, value size, key size].
  };

  Tensors in;
  std::optional<Tensor> starts;  ///< Of packed sequences.
  bool erases = false;           ///< It is the delta rule, which takes no `skip`.
  bool normalizes = false;       ///< q and k are divided by their norms.
  Value scale = 1.0;

  /// `final` gets the last states, if it is defined.
  void forward(const Tensor& out, const Tensor& final) const;
  void backward(const Tensor& grad, const Tensor& of_final, const Tensors& gradients) const;
  /// For a length of 1. It updates `in.initial`, or those of its states that `indices` names.
  void step(const std::optional<Tensor>& indices, const Tensor& out) const;

  DType arithmetic() const { return arithmetic_type(in.v.dtype()); }
  Values state_shape() const {
    return {starts ? starts->numel() - 1 : in.v.dim(0), in.v.dim(2), in.v.dim(3), in.k.dim(3)};
  }
  Value heads_in_group() const { return in.v.dim(2) / maximum(in.k.dim(2), 1); }
  /// The key size, rounded up to whole steps of a product.
  int64_t key_tile() const {
    require(in.k.dim(3) >= 1 && in.k.dim(3) <= 256, "a key must have 1 to 256 elements");
    return cdiv(std::clamp<int64_t>(specialize(in.k.dim(3)), 1, 256), 16) * 16;
  }
  /// What multiplies each row of a tile of queries or keys.
  Value inverse_norm(const Value& x) const {
    return normalizes ? rsqrt(sum(widen(x) * widen(x), -1, keep_dims) + 1e-6)
                      : ones({x.dim(0), 1}, arithmetic());
  }
};

}  // namespace kiln::kernels
