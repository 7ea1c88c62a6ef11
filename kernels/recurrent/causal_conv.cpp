// A short causal convolution of each channel of x[batch, length, channels].
//
// A block walks along a chunk of tokens with some channels, and keeps the last few rows in
// registers. So each element is loaded and converted about once.

#include "kernels/activations.h"
#include "kernels/families.h"
#include "kernels/recurrent/sequences.h"
#include "kernels/reduction.h"

namespace kiln::kernels {
namespace {

using Optional = std::optional<Tensor>;

constexpr const char* state_rule = "a state must be [sequences, channels, width - 1]";

/// The checked weights, and a block's tile of the channels.
struct Filter {
  Filter(const Tensor& x, const Tensor& weights, const Optional& biases, bool activates,
         int64_t bytes_a_thread)
      : weight(weights),
        bias(biases),
        silu(activates),
        type(x.dtype()),
        channels(128 * std::max<int64_t>(bytes_a_thread / size_of(type), 1)) {
    for (const Tensor& tensor : {x, weight, bias.value_or(weight)}) require_float(tensor);
    require(weight.rank() == 2, "weight must be [channels, width]");
    require(weight.dim(0) == x.dim(-1), "weight needs a row for each channel of x");
    require(weight.dim(1) >= 1 && weight.dim(1) <= 8, "the width must be from 1 to 8");
    if (bias) require_shape(*bias, {x.dim(-1)}, "bias needs an element for each channel");
    width = static_cast<int>(std::clamp<int64_t>(specialize(weight.dim(1)), 1, 8));
  }

  Values state_shape(const Value& sequences) const { return {sequences, weight.dim(0), width - 1}; }
  Tensor checked_state(const Optional& state, const Value& sequences) const {
    if (!state) return {};
    require_float(*state);
    require_shape(*state, state_shape(sequences), state_rule);
    return *state;
  }

  Value blocks() const { return cdiv(weight.dim(0), channels); }
  /// Row i of [rows, channels], which may be past an edge.
  Tensor row(const Tensor& x, const Value& i) const {
    return x.window({1, channels}, {i, block(0) * channels});
  }
  Value read(const Tensor& x, const Value& i) const {
    return cast(load(row(x, i)), arithmetic_type(type));
  }
  void write(const Tensor& x, const Value& i, const Value& v) const {
    store(row(x, i), cast(v, x.dtype()));
  }

  /// Each tap, and then the bias.
  Values parameters() const {
    // A channel's taps lie side by side. Loaded one by one, they would cost more than a chunk of x.
    const Value taps = load(weight.flatten().tile({channels * width}, {block(0)}));
    Values all = split(transpose(reshape(taps, {channels, width})), 0, width);
    const ThreadValueLayout runs{{1, channels}, Layout({128, channels / 128}, {channels / 128, 1})};
    for (Value& tap : all) tap = cast(arrange(tap, runs), arithmetic_type(type));
    all.push_back(bias ? read(bias->expand_dims(0), 0) : zeros_like(all[0]));
    return all;
  }

  /// One token's result, from its `width` inputs, oldest first.
  Value apply(const Values& parameters, const Values& inputs) const {
    Value total = parameters[width];
    for (int i = 0; i < width; ++i) total = total + parameters[i] * inputs[i];
    return silu ? silu_of(total, math_for(type)) : total;
  }

  /// The inputs before token `end` of a sequence. Its initial state has those before the first.
  Values history(const Sequences::Sequence& sequence, const Tensor& x, const Tensor& initial,
                 const Value& end) const {
    Values rows;
    for (int i = 0; i < width - 1; ++i) {
      const Value own = read(sequence.of(x), end + i - (width - 1));
      rows.push_back(initial.defined() ? own + read(initial[sequence.index].transpose(), end + i)
                                       : own);
    }
    return rows;
  }

  Tensor weight;
  Optional bias;
  bool silu;
  DType type;
  int64_t channels;
  int width = 1;
};

/// The last few rows of a walk.
struct Window {
  explicit Window(const Values& rows) : held(rows.begin(), rows.end()) {}

  /// Gives the rows, with `newest` after them.
  Values with(const Value& newest) const {
    Values rows(held.begin(), held.end());
    rows.push_back(newest);
    return rows;
  }
  /// Keeps all but the oldest.
  void slide(const Values& rows) {
    for (size_t i = 0; i < held.size(); ++i) held[i] = rows[i + 1];
  }

  std::vector<Var> held;
};

void causal_conv1d(Tensor x, Tensor weight, Optional bias, bool silu, Optional initial_state,
                   Optional starts, bool final_state) {
  require(x.rank() == 3, "x must be [batch, length, channels]");
  const Filter filter(x, weight, bias, silu, tunable("bytes", {16, 8}, 16));
  const int64_t tokens = tunable("tokens", {16, 32, 64, 128}, 64);
  const int unrolled = static_cast<int>(tunable("unrolled", {4, 8}));
  const Sequences sequences(x, starts, tokens);
  const Tensor initial = filter.checked_state(initial_state, sequences.count());
  const Tensor y = output(x.shape(), x.dtype());
  const Tensor final =
      final_state ? output(filter.state_shape(sequences.count()), x.dtype()) : Tensor();
  launch({.grid = {filter.blocks(), sequences.slots()}, .warps = 4, .stages = 3}, [&] {
    const auto [sequence, chunk] = sequences.in_slot(block(1));
    const Value first = chunk * tokens;
    const Values parameters = filter.parameters();
    Window window(filter.history(sequence, x, initial, first));
    for (Value t : range(first, minimum(first + tokens, sequence.length), unrolled)) {
      Values rows;
      for (int i = 0; i < unrolled; ++i) rows.push_back(filter.read(sequence.of(x), t + i));
      for (int i = 0; i < unrolled; ++i) {
        const Values inputs = window.with(rows[i]);
        filter.write(sequence.of(y), t + i, filter.apply(parameters, inputs));
        window.slide(inputs);
      }
    }
    if (!final_state) return;
    for (auto _ : when(chunk == 0)) {
      const Values last = filter.history(sequence, x, initial, sequence.length);
      for (int i = 0; i < std::ssize(last); ++i)
        filter.write(final[sequence.index].transpose(), i, last[i]);
    }
  });
}

/// An input's gradient is whole `width - 1` tokens later, so a block walks that far past its chunk.
void causal_conv1d_backward(Tensor grad, Optional grad1, Tensor x, Tensor weight, Optional bias,
                            bool silu, Optional initial_state, Optional starts) {
  require(x.rank() == 3, "x must be [batch, length, channels]");
  require_float(grad);
  require_shape(grad, x.shape(), "grad and x must have one shape");
  const Filter filter(x, weight, bias, silu, tunable("bytes", {8, 16}, 16));
  const int64_t tokens = tunable("tokens", {64, 128, 256}, 256);
  const int unrolled = static_cast<int>(tunable("unrolled", {4, 2}));
  const int width = filter.width;
  const Sequences sequences(x, starts, tokens);
  const Tensor initial = filter.checked_state(initial_state, sequences.count()),
               of_final = filter.checked_state(grad1, sequences.count());
  const Tensor dx = output_gradient("x", x), dw = output_gradient("weight", weight),
               db = output_gradient("bias", bias.value_or(Tensor())),
               d_initial = output_gradient("initial_state", initial);
  const Tensor parts =
      workspace({sequences.slots(), width + 1, x.dim(2)}, arithmetic_type(x.dtype()));
  launch({.grid = {filter.blocks(), sequences.slots()}, .warps = 4, .stages = 3}, [&] {
    const auto [sequence, chunk] = sequences.in_slot(block(1));
    const Value first = chunk * tokens, end = clamp(sequence.length, first, first + tokens);
    const Values parameters = filter.parameters();
    const Value zero = zeros_like(parameters[0]);
    Window window(filter.history(sequence, x, initial, first)), pending(Values(width - 1, zero));
    std::vector<Var> totals;
    while (totals.size() < parameters.size()) totals.emplace_back(zero);

    const auto function = [&](const Values& v) {
      return Values{filter.apply(v, {v.begin() + width + 1, v.end()})};
    };
    const auto walk = [&](const Value& from, int count, bool is_own) {
      Values rows, grads;
      for (int i = 0; i < count; ++i) {
        rows.push_back(filter.read(sequence.of(x), from + i));
        grads.push_back(filter.read(sequence.of(grad), from + i));
      }
      for (int i = 0; i < count; ++i) {
        const Values inputs = window.with(rows[i]);
        Values operands = parameters, sums = pending.with(zero);
        operands.insert(operands.end(), inputs.begin(), inputs.end());
        const Values found = vjp(function, operands).pullback({grads[i]});
        for (int j = 0; j <= width && is_own; ++j) totals[j] += found[j];
        for (int j = 0; j < width; ++j) sums[j] = sums[j] + found[width + 1 + j];
        window.slide(inputs);
        pending.slide(sums);
        const Value t = from + i;
        const Value whole =
            of_final.defined()
                ? sums[0] + filter.read(of_final[sequence.index].transpose(), t - sequence.length)
                : sums[0];
        if (dx.defined())
          filter.write(sequence.of(dx).slice(0, first, end - first), t - (width - 1) - first,
                       whole);
        if (d_initial.defined()) filter.write(d_initial[sequence.index].transpose(), t, whole);
      }
    };
    const Value steps = cdiv(end - first, unrolled);
    for (Value i : range(steps)) walk(first + i * unrolled, unrolled, true);
    walk(first + steps * unrolled, width - 1, false);
    for (int j = 0; j <= width; ++j) filter.write(parts[block(1)], j, totals[j]);
  });
  if (dw.defined()) sum_axis(parts.slice(1, 0, width), 0, dw.transpose());
  if (db.defined()) sum_axis(parts.select(1, width), 0, db);
}

void causal_conv1d_step(Tensor x, Tensor weight, Tensor state, Optional bias, bool silu,
                        Optional indices) {
  require(x.rank() == 2, "x must be [batch, channels]");
  const Filter filter(x, weight, bias, silu, 2);
  check_states(state, indices, x.dim(0), {x.dim(1), filter.width - 1}, state_rule);
  const Tensor y = output(x.shape(), x.dtype());
  launch({.grid = {filter.blocks(), x.dim(0)}, .warps = 4}, [&] {
    const auto update = [&](const Tensor& own) {
      Values inputs;
      for (int i = 0; i + 1 < filter.width; ++i) inputs.push_back(filter.read(own.transpose(), i));
      inputs.push_back(filter.read(x, block(1)));
      filter.write(y, block(1), filter.apply(filter.parameters(), inputs));
      for (int i = 0; i + 1 < filter.width; ++i) filter.write(own.transpose(), i, inputs[i + 1]);
    };
    with_state(state, indices, block(1), update, [&] { store(filter.row(y, block(1)), 0); });
  });
}

}  // namespace

void add_causal_conv_kernels(std::vector<Kernel>& library) {
  const ParameterName silu{"silu", false};
  library.push_back(
      define("causal_conv1d", causal_conv1d,
             {"x", "weight", "bias", silu, "initial_state", "starts", {"final_state", false}}));
  library.push_back(
      define_backward(library.back(), causal_conv1d_backward,
                      {"grad", "grad1", "x", "weight", "bias", silu, "initial_state", "starts"},
                      {"x", "weight", "bias", "initial_state"}));
  library.push_back(define("causal_conv1d_step", causal_conv1d_step,
                           {"x", "weight", "state", "bias", silu, "indices"}));
}

}  // namespace kiln::kernels
