#include "dsl/backward.h"

#include "dsl/core/module.h"
#include "dsl/trace/view.h"
#include "runtime/error.h"
#include "runtime/pairing.h"

namespace kiln {

using namespace detail;

Kernel detail::make_backward(const Kernel& forward, std::vector<Parameter> parameters,
                             std::vector<ParameterName> names,
                             const std::vector<std::string>& gradients,
                             std::function<void()> body) {
  const Location where = names.empty() ? Location::current() : names[0].where;
  for (const std::string& name : gradients) {
    parameters.push_back(ParameterOf<bool>::describe());
    names.emplace_back(fmt::format("{}{}", Pairing::want_prefix, name).c_str(), true, where);
  }
  const Kernel backward = make_kernel(fmt::format("{}{}", forward.name(), Pairing::suffix),
                                      std::move(parameters), names, std::move(body));
  try {
    if (Pairing(forward, backward).gradients.empty())
      throw Error(backward.name() + " must give the gradient of some tensor");
  } catch (const Error& error) {
    refuse_definition(fmt::format("{}:{}: {}", where.file_name(), where.line(), error.what()));
  }
  return backward;
}

bool detail::flag_named(std::string_view name) {
  const std::span<const Parameter> parameters = tracing().options.parameters;
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  if (found == parameters.end()) reject("this kernel has no flag '{}'", name);
  return constant_parameter(static_cast<int>(found - parameters.begin())).integer != 0;
}

int detail::argument_of(const Tensor& view) {
  const TensorState& state = view.state();
  return state.is_global() && state.resource < max_arguments ? state.resource : -1;
}

Tensor output_gradient(std::string_view name, const Tensor& input, OutputOptions options,
                       Location where) {
  Trace::at(where);
  if (flag_named(fmt::format("{}{}", Pairing::want_prefix, name)) && input.defined() &&
      is_float(input.dtype()))
    return output(input.shape(), input.dtype(), options, where);
  output({0}, f32, {}, where);
  return {};
}

}  // namespace kiln
