// Mamba-2's state space layer, which is linear attention with c as queries, b as keys and x as
// values.

#include "kernels/families.h"
#include "kernels/recurrent/recurrence.h"

namespace kiln::kernels {
namespace {

using Optional = std::optional<Tensor>;

constexpr const char* state_rule = "a state must be [sequences, heads, head size, state size]";

/// The recurrence, and the map that gives its gates g, beta and skip.
struct Layer {
  Recurrence recurrence;
  RowMap gates;

  /// A workspace for each gate.
  std::vector<Tensor> for_gates() const {
    std::vector<Tensor> tensors(3);
    for (Tensor& tensor : tensors)
      tensor = workspace(recurrence.in.v.select(3, 0).shape(), recurrence.arithmetic());
    return tensors;
  }

  Tensor checked(const Optional& state) const {
    if (!state) return {};
    require_float(*state);
    require_shape(*state, recurrence.state_shape(), state_rule);
    return *state;
  }
};

/// Checks the arguments, and launches the gates.
Layer layer_of(const Tensor& x, const Tensor& dt, const Tensor& a, const Tensor& b, const Tensor& c,
               const Optional& d, const Optional& dt_bias, bool softplus, const Optional& starts) {
  for (const Tensor& tensor : {x, dt, a, d.value_or(a), dt_bias.value_or(a)}) require_float(tensor);
  require(b.dtype() == x.dtype() && c.dtype() == x.dtype(), "x, b and c must have one type");
  require(x.rank() == 4 && b.rank() == 4,
          "x, b and c must be [batch, length, heads or groups, size]");
  require_shape(c, b.shape(), "b and c must have one shape");
  require(x.dim(0) == b.dim(0) && x.dim(1) == b.dim(1), "b must have the tokens of x");
  require(b.dim(2) > 0 && x.dim(2) % b.dim(2) == 0, "x's heads must be a multiple of b's groups");
  require_shape(dt, x.select(3, 0).shape(), "dt needs an element for each token and head");
  for (const Tensor& tensor : {a, d.value_or(a), dt_bias.value_or(a)})
    require_shape(tensor, {x.dim(2)}, "a, d and dt_bias need an element for each head");

  const auto function = [=](Value given, Value rate, std::optional<Value> skip,
                            std::optional<Value> bias) {
    const Value z = bias ? given + *bias : given;
    const Value step = softplus ? where(z > 40, z, log1p(exp(z))) : z;
    return std::array{step * rate, step, skip.value_or(zeros_like(step))};
  };
  Layer layer{{.in = {c, b, x}, .starts = starts}, row_map({dt, a, d, dt_bias}, function)};
  const std::vector<Tensor> gates = layer.for_gates();
  layer.gates.forward(gates);
  layer.recurrence.in = {c, b, x, gates[0], gates[1], gates[2]};
  return layer;
}

void ssd(Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c, Optional d, Optional dt_bias,
         bool softplus, Optional initial_state, Optional starts, bool final_state) {
  Layer layer = layer_of(x, dt, a, b, c, d, dt_bias, softplus, starts);
  Recurrence& r = layer.recurrence;
  r.in.initial = layer.checked(initial_state);
  const Tensor out = output(x.shape(), x.dtype());
  r.forward(out, final_state ? output(r.state_shape(), r.arithmetic()) : Tensor());
}

void ssd_backward(Tensor grad, Optional grad1, Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c,
                  Optional d, Optional dt_bias, bool softplus, Optional initial_state,
                  Optional starts) {
  Layer layer = layer_of(x, dt, a, b, c, d, dt_bias, softplus, starts);
  layer.recurrence.in.initial = layer.checked(initial_state);
  const Tensor dx = output_gradient("x", x), d_dt = output_gradient("dt", dt),
               da = output_gradient("a", a), db = output_gradient("b", b),
               dc = output_gradient("c", c), dd = output_gradient("d", d.value_or(Tensor())),
               d_bias = output_gradient("dt_bias", dt_bias.value_or(Tensor())),
               d_initial = output_gradient("initial_state", initial_state.value_or(Tensor()));
  const std::vector<Tensor> of_gates = layer.for_gates();
  layer.recurrence.backward(grad, layer.checked(grad1),
                            {dc, db, dx, of_gates[0], of_gates[1], of_gates[2], d_initial});
  layer.gates.backward(of_gates, {d_dt, da, dd, d_bias});
}

void ssd_step(Tensor x, Tensor dt, Tensor a, Tensor b, Tensor c, Tensor state, Optional d,
              Optional dt_bias, bool softplus, Optional indices) {
  require(x.rank() == 3 && b.rank() == 3 && c.rank() == 3,
          "x, b and c must be [batch, heads or groups, size]");
  require(dt.rank() == 2, "dt must be [batch, heads]");
  Recurrence r = layer_of(x.expand_dims(1), dt.expand_dims(1), a, b.expand_dims(1),
                          c.expand_dims(1), d, dt_bias, softplus, {})
                     .recurrence;
  check_states(state, indices, x.dim(0), {x.dim(1), x.dim(2), b.dim(2)}, state_rule);
  r.in.initial = state;
  r.step(indices, output(x.shape(), x.dtype()).expand_dims(1));
}

}  // namespace

void add_ssd_kernels(std::vector<Kernel>& library) {
  const ParameterName softplus{"softplus", false};
  library.push_back(define("ssd", ssd,
                           {"x",
                            "dt",
                            "a",
                            "b",
                            "c",
                            "d",
                            "dt_bias",
                            softplus,
                            "initial_state",
                            "starts",
                            {"final_state", false}}));
  library.push_back(define_backward(library.back(), ssd_backward,
                                    {"grad", "grad1", "x", "dt", "a", "b", "c", "d", "dt_bias",
                                     softplus, "initial_state", "starts"},
                                    {"x", "dt", "a", "b", "c", "d", "dt_bias", "initial_state"}));
  library.push_back(
      define("ssd_step", ssd_step,
             {"x", "dt", "a", "b", "c", "state", "d", "dt_bias", softplus, "indices"}));
}

}  // namespace kiln::kernels
