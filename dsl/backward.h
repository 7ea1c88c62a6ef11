#pragma once

#include "core/host.h"
#include "core/jit.h"

// Pairs a kernel with its backward kernel, which PyTorch, JAX, bundles and `kiln gradcheck` then
// find for themselves.
namespace kiln {

namespace detail {

/// Appends a `want_` flag for each of `gradients`, and checks the pair.
KILN_API Kernel make_backward(const Kernel& forward, std::vector<Parameter> parameters,
                              std::vector<ParameterName> names,
                              const std::vector<std::string>& gradients,
                              std::function<void()> body);
/// The value of the traced kernel's flag of this name.
KILN_API bool flag_named(std::string_view name);
/// The number of the argument that `view` is of, counting outputs last; -1 for other memory.
KILN_API int argument_of(const Tensor& view);

}  // namespace detail

/// Defines `NAME_backward`, whose outputs are the gradients of the inputs named in `gradients`:
///
///   define_backward(softmax, softmax_backward, {"grad", "y", {"axis", -1}}, {"x"});
///
/// A parameter named as one of `forward`'s takes that argument. `grad`, `grad1`, ... take the
/// gradients of the outputs, and the other tensors take the outputs themselves, in order.
template <class Function>
Kernel define_backward(const Kernel& forward, Function function,
                       const std::vector<ParameterName>& names,
                       const std::vector<std::string>& gradients) {
  const detail::Binding bound = detail::bind(function);
  return detail::remember(
      detail::make_backward(forward, bound.parameters, names, gradients, bound.body),
      detail::abi_stamp);
}

/// In a backward kernel, declares the next output as the gradient of the input `name`, which is
/// like `input`. If the caller does not want it, the output is empty, and the result undefined.
KILN_API Tensor output_gradient(std::string_view name, const Tensor& input,
                                OutputOptions options = {}, Location where = Location::current());

}  // namespace kiln
