// The gated delta rule, with flash-linear-attention's layouts and defaults.

#include <cmath>

#include "kernels/families.h"
#include "kernels/recurrent/recurrence.h"

namespace kiln::kernels {
namespace {

using Optional = std::optional<Tensor>;

constexpr const char* state_rule = "a state must be [sequences, value heads, key size, value size]";

/// Here a state has the key size first.
Tensor swapped(const Optional& state) {
  if (!state || !state->defined()) return {};
  require(state->rank() == 4, state_rule);
  return state->transpose();
}

Recurrence delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                      const Tensor& beta, const OptionalScalar<f64>& scale, bool normalize) {
  for (const Tensor& x : {v, g, beta}) require_float(x);
  require(q.dtype() == v.dtype() && k.dtype() == v.dtype(), "q, k and v must have one type");
  require(q.rank() == 4 && v.rank() == 4, "q, k and v must be [batch, length, heads, size]");
  require_shape(k, q.shape(), "q and k must have one shape");
  require(v.dim(0) == q.dim(0) && v.dim(1) == q.dim(1), "v must have the tokens of q");
  require(q.dim(2) > 0 && v.dim(2) % q.dim(2) == 0, "v's heads must be a multiple of q's");
  for (const Tensor& x : {g, beta})
    require_shape(x, v.select(3, 0).shape(),
                  "g and beta need an element for each token and head of v");
  const double usual = 1 / std::sqrt(std::max<int64_t>(specialize(q.dim(3)), 1));
  return {.in = {q, k, v, g, beta},
          .erases = true,
          .normalizes = normalize,
          .scale = scale.value_or(usual)};
}

Tensor checked_state(const Recurrence& r, const Optional& state) {
  if (!state) return {};
  require_float(*state);
  require_shape(swapped(state), r.state_shape(), state_rule);
  return swapped(state);
}

void gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Optional initial_state,
                      Optional starts, OptionalScalar<f64> scale, bool normalize,
                      bool final_state) {
  Recurrence r = delta_rule(q, k, v, g, beta, scale, normalize);
  r.starts = starts;
  r.in.initial = checked_state(r, initial_state);
  const Tensor out = output(v.shape(), v.dtype());
  const Values s = r.state_shape();
  r.forward(out,
            final_state ? output({s[0], s[1], s[3], s[2]}, r.arithmetic()).transpose() : Tensor());
}

void gated_delta_rule_backward(Tensor grad, Optional grad1, Tensor q, Tensor k, Tensor v, Tensor g,
                               Tensor beta, Optional initial_state, Optional starts,
                               OptionalScalar<f64> scale, bool normalize) {
  Recurrence r = delta_rule(q, k, v, g, beta, scale, normalize);
  r.starts = starts;
  r.in.initial = checked_state(r, initial_state);
  r.backward(
      grad, checked_state(r, grad1),
      {.q = output_gradient("q", q),
       .k = output_gradient("k", k),
       .v = output_gradient("v", v),
       .g = output_gradient("g", g),
       .beta = output_gradient("beta", beta),
       .initial = swapped(output_gradient("initial_state", initial_state.value_or(Tensor())))});
}

void gated_delta_rule_step(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor state,
                           Optional indices, OptionalScalar<f64> scale, bool normalize) {
  require(v.rank() == 3 && q.rank() == 3 && k.rank() == 3,
          "q, k and v must be [batch, heads, size]");
  require(g.rank() == 2 && beta.rank() == 2, "g and beta must be [batch, heads]");
  Recurrence r = delta_rule(q.expand_dims(1), k.expand_dims(1), v.expand_dims(1), g.expand_dims(1),
                            beta.expand_dims(1), scale, normalize);
  check_states(state, indices, v.dim(0), {v.dim(1), k.dim(2), v.dim(2)}, state_rule);
  r.in.initial = swapped(state);
  r.step(indices, output(v.shape(), v.dtype()).expand_dims(1));
}

}  // namespace

void add_delta_rule_kernels(std::vector<Kernel>& library) {
  const ParameterName normalize{"normalize", false};
  library.push_back(define("gated_delta_rule", gated_delta_rule,
                           {"q",
                            "k",
                            "v",
                            "g",
                            "beta",
                            "initial_state",
                            "starts",
                            "scale",
                            normalize,
                            {"final_state", false}}));
  library.push_back(define_backward(
      library.back(), gated_delta_rule_backward,
      {"grad", "grad1", "q", "k", "v", "g", "beta", "initial_state", "starts", "scale", normalize},
      {"q", "k", "v", "g", "beta", "initial_state"}));
  library.push_back(define("gated_delta_rule_step", gated_delta_rule_step,
                           {"q", "k", "v", "g", "beta", "state", "indices", "scale", normalize}));
}

}  // namespace kiln::kernels
