#include "tools/kiln/backward.h"

#include <algorithm>

#include "runtime/error.h"

namespace kiln::cli {

const Kernel& backward_of(const Catalog& kernels, const std::string& name) {
  const Kernel& forward = kernels.find(name);
  const Kernel& backward = kernels.find(name + std::string(Pairing::suffix));
  if (find_backward(forward, {&backward, 1}) == nullptr)
    throw Error(backward.name() + " is not paired with " + forward.name() +
                "; define it with define_backward");
  return backward;
}

std::vector<Named> backward_arguments(const Kernel& forward, const Kernel& backward,
                                      const std::vector<Input>& inputs,
                                      const std::vector<TensorView>& outputs,
                                      const std::vector<TensorView>& grads) {
  using enum Pairing::Source::Kind;
  const Pairing pairing(forward, backward);
  std::vector<Named> arguments;
  for (size_t i = 0; i < pairing.sources.size(); ++i) {
    const auto [kind, index] = pairing.sources[i];
    const Parameter& parameter = backward.parameters()[i];
    if (kind == argument) {
      const auto given = std::ranges::find(inputs, parameter.name, &Input::name);
      const Argument& value =
          given == inputs.end() ? forward.parameters()[index].default_value : given->value;
      if (value.kind != Argument::Kind::none) arguments.push_back({parameter.name, value});
    } else if (kind == gradient || kind == output) {
      if (index < std::ssize(outputs))
        arguments.push_back({parameter.name, (kind == gradient ? grads : outputs)[index]});
      else if (!parameter.has_default)
        throw Error(forward.name() + " has no output for '" + parameter.name + "' of " +
                    backward.name());
    }
  }
  return arguments;
}

}  // namespace kiln::cli
