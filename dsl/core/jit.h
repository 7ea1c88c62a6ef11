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
struct KILN_API ParameterName {
  ParameterName(const char* text, Location at = Location::current());
  ParameterName(const char* text, Argument value, Location at = Location::current());

  std::string name;
  std::optional<Argument> default_value;
  Location where;
};

/// Names in braces, or in a vector.
struct ParameterNames {
  ParameterNames(std::initializer_list<ParameterName> names)
      : first(std::data(names)), count(names.size()) {}
  ParameterNames(const std::vector<ParameterName>& names)
      : first(names.data()), count(names.size()) {}

  const ParameterName* first;
  size_t count;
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

/// A function's parameters, and what traces it on a call's arguments. Its members are not inline,
/// since each template that an author's file instantiates lengthens every edit's build.
struct KILN_API Binding {
  explicit Binding(std::function<void()> traces);
  Binding(Binding&& other) noexcept;
  ~Binding();

  void add(const Parameter& parameter);
  Kernel kernel(std::string_view name, ParameterNames names) const;

  std::vector<Parameter> parameters;
  std::function<void()> body;
};

template <size_t i, class... Parameters>
using Passed = std::remove_cvref_t<std::tuple_element_t<i, std::tuple<Parameters...>>>;

/// Braces give a constructor its arguments in order, which a call would not.
template <class... Types>
struct InOrder {
  template <class Function, class... Bound>
  InOrder(Function& function, Types... passed, const Bound&... bound) {
    if constexpr (std::is_void_v<decltype(function(passed..., bound...))>) {
      function(passed..., bound...);
    } else {
      Returned returned;
      add_tensors(returned, function(passed..., bound...));
      returned.check();
    }
  }
};

/// The first argument only names the function's parameters.
template <class Result, class... Parameters, class Function, class... Bound>
Binding bind_as(std::function<Result(Parameters...)>*, Function function, Bound... bound) {
  return [&]<size_t... i>(std::index_sequence<i...>) {
    Binding binding([=]() mutable {
      InOrder<Passed<i, Parameters...>...>{
          function, ParameterOf<Passed<i, Parameters...>>::get(i)..., bound...};
    });
    (binding.add(ParameterOf<Passed<i, Parameters...>>::describe()), ...);
    return binding;
  }(std::make_index_sequence<sizeof...(Parameters) - sizeof...(Bound)>());
}

template <class Function, class... Bound>
Binding bind(Function function, Bound... bound) {
  return bind_as(static_cast<decltype(std::function(function))*>(nullptr), function, bound...);
}

}  // namespace detail

/// A kernel that compiles `function` for each new class of arguments. Call it with the inputs and
/// then the outputs, in the order of their `output` declarations.
template <class Function, class... Bound>
Kernel jit(Function function, Bound... bound) {
  return detail::bind(function, bound...).kernel("kernel", {});
}

/// Like `jit`, with the names that errors, the command line and Python use.
template <class Function, class... Bound>
Kernel define(std::string_view name, Function function, ParameterNames names, Bound... bound) {
  return detail::remember(detail::bind(function, bound...).kernel(name, names), detail::abi_stamp);
}

}  // namespace kiln
