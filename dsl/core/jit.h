#pragma once

#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "../../runtime/kernel.h"
#include "abi.h"
#include "returned.h"
#include "tensor.h"

// A kernel's function takes these types from each call:
//   Tensor, Scalar<dtype>                   run-time values
//   bool, integers, float, double, DType    constants, with a variant for each value
//   std::optional of a Tensor or a constant, OptionalScalar<dtype>    what a call may leave out
// Its last parameters may be of any type, with values given once to `jit` or `define`.
namespace kiln {

/// A parameter's name. One that has a default is passed by name, and so is an optional one.
struct ParameterName {
  ParameterName(const char* text, Location at = Location::current()) : name(text), where(at) {}
  ParameterName(const char* text, Argument value, Location at = Location::current())
      : name(text), default_value(value), where(at) {}

  std::string name;
  std::optional<Argument> default_value;
  Location where;
};

namespace detail {

KILN_API std::optional<Tensor> tensor_parameter(int index);
KILN_API Value scalar_parameter(int index, const Argument& otherwise = {});
KILN_API const Argument& constant_parameter(int index);
KILN_API Kernel make_kernel(std::string name, std::vector<Parameter> parameters,
                            const std::vector<ParameterName>& names, std::function<void()> body,
                            Location where = Location::current());
/// Makes the kernel known to `--load` and `kiln.load`. `stamp` is its definer's own `abi_stamp`.
KILN_API const Kernel& remember(const Kernel& kernel, const char* stamp);
/// Refuses a call whose integer constant the parameter's C++ type cannot hold.
KILN_API void require_within(int index, int64_t low, int64_t high);

}  // namespace detail

/// A run-time number that a call may leave out, which makes no other variant.
template <DType type>
class OptionalScalar {
 public:
  explicit OptionalScalar(int index) : index_(index) {}
  Value value_or(detail::Number auto otherwise) const {
    return detail::scalar_parameter(index_, otherwise);
  }

 private:
  int index_;
};

namespace detail {

template <class T>
struct ParameterOf {
  static_assert(Number<T> || std::same_as<T, DType>,
                "a call cannot pass this type; give its value to jit or define");
  static Parameter describe() {
    using enum Parameter::Kind;
    return {.kind = std::same_as<T, DType>   ? dtype
                    : std::same_as<T, bool>  ? flag
                    : std::floating_point<T> ? real
                                             : integer};
  }
  static T get(int index) {
    const Argument& value = constant_parameter(index);
    if constexpr (std::floating_point<T>)
      if (value.kind == Argument::Kind::real) return static_cast<T>(value.real);
    if constexpr (std::integral<T> && !std::same_as<T, bool> && sizeof(T) < sizeof(int64_t))
      require_within(index, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
    return static_cast<T>(value.integer);
  }
};
template <>
struct ParameterOf<Tensor> {
  static Parameter describe() { return {}; }
  static Tensor get(int index) { return *tensor_parameter(index); }
};
template <>
struct ParameterOf<std::optional<Tensor>> {
  static Parameter describe() { return {.has_default = true}; }
  static std::optional<Tensor> get(int index) { return tensor_parameter(index); }
};
template <class T>
  requires Number<T> || std::same_as<T, DType>
struct ParameterOf<std::optional<T>> {
  static Parameter describe() {
    return {.kind = ParameterOf<T>::describe().kind, .has_default = true};
  }
  static std::optional<T> get(int index) {
    if (constant_parameter(index).kind == Argument::Kind::none) return std::nullopt;
    return ParameterOf<T>::get(index);
  }
};
template <DType type>
struct ParameterOf<OptionalScalar<type>> {
  static Parameter describe() {
    return {.kind = Parameter::Kind::scalar, .dtype = type, .has_default = true};
  }
  static OptionalScalar<type> get(int index) { return OptionalScalar<type>(index); }
};
template <DType type>
struct ParameterOf<Scalar<type>> {
  static Parameter describe() { return {.kind = Parameter::Kind::scalar, .dtype = type}; }
  static Scalar<type> get(int index) { return {scalar_parameter(index)}; }
};

/// The parameters that a call passes, and what traces `function` on its arguments.
template <class Result, class... Parameters, class... Bound>
std::pair<std::vector<Parameter>, std::function<void()>> bound_call(
    std::function<Result(Parameters...)> function, Bound... bound) {
  using Types = std::tuple<std::remove_cvref_t<Parameters>...>;
  return [&]<size_t... i>(std::index_sequence<i...>) {
    const std::function<void()> body = [=] {
      // Braces fix the order of evaluation.
      std::tuple<std::tuple_element_t<i, Types>...> passed{
          ParameterOf<std::tuple_element_t<i, Types>>::get(i)...};
      if constexpr (std::is_void_v<Result>)
        function(std::get<i>(passed)..., bound...);
      else
        check_returned(tensors_in(function(std::get<i>(passed)..., bound...)));
    };
    return std::pair(
        std::vector<Parameter>{ParameterOf<std::tuple_element_t<i, Types>>::describe()...}, body);
  }(std::make_index_sequence<sizeof...(Parameters) - sizeof...(Bound)>());
}

template <class Function, class... Bound>
Kernel bind(std::string name, Function function, const std::vector<ParameterName>& names,
            Bound... bound) {
  auto [parameters, body] = bound_call(function, bound...);
  return make_kernel(std::move(name), std::move(parameters), names, std::move(body));
}

}  // namespace detail

/// A kernel that compiles `function` for each new class of arguments. Call it with the inputs and
/// then the outputs, in the order of their `output` declarations.
template <class Function, class... Bound>
Kernel jit(Function function, Bound... bound) {
  return detail::bind("kernel", std::function(function), {}, bound...);
}

/// Like `jit`, with the names that errors, the command line and Python use.
template <class Function, class... Bound>
Kernel define(std::string name, Function function, const std::vector<ParameterName>& names,
              Bound... bound) {
  return detail::remember(detail::bind(std::move(name), std::function(function), names, bound...),
                          detail::abi_stamp);
}

}  // namespace kiln
