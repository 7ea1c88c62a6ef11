#pragma once

#include <array>

#include "../dsl/kiln.h"
#include "../dsl/row_function.h"

// Kernels from functions of one row, or of one element, with their backward kernels.
// docs/gradients.md has examples.
namespace kiln {

/// A row function's parameter that is one number for each row, such as a label.
struct PerRow : Value {};

/// A tensor that a row function reads. If there is none, the function gets an undefined value.
struct RowInput {
  RowInput(const Tensor& given) : tensor(given) {}
  RowInput(const std::optional<Tensor>& given, bool each = false)
      : tensor(given.value_or(Tensor())), is_per_row(each) {}

  Tensor tensor;
  bool is_per_row = false;
};
/// The tensor lacks the rows' axis, and the function gets a scalar.
inline RowInput per_row(const std::optional<Tensor>& tensor) { return {tensor, true}; }

/// Averages a function's only result, which is one number for each row, as a loss is.
struct RowMean {
  /// One for each row. Without them all rows count.
  std::optional<Tensor> labels;
  /// Whether a label's row counts; the function must give 0 for the others. `exists` is false for
  /// padding.
  std::function<Value(const Value& label, const Value& exists)> counts;
  /// The mean of no rows.
  double of_none = std::numeric_limits<double>::quiet_NaN();
};

struct RowMapOptions {
  int axis = -1;  ///< Of the rows.
  /// Of the outputs. By default a row of f32 takes the first input's type, if that is f16 or bf16.
  std::vector<DType> types;
  std::optional<RowMean> mean;
};

/// A function of one row, with the tensors to map it over, which broadcast together. It gets f16
/// and bf16 as f32, and gives rows, or one number for each. It is traced several times, and may not
/// touch memory. How often the row is read and who holds it are decided here.
class KILN_API RowMap {
 public:
  RowMap(std::vector<RowInput> inputs, TileFunction function, RowMapOptions options = {},
         Location where = Location::current());

  /// Declares the results as the kernel's next outputs. `in_place` is for those that are rows, and
  /// is right only if no input is a view that moves elements.
  std::vector<Tensor> declare_outputs(bool in_place = false) const;
  /// Launches into those outputs, and gives them.
  std::vector<Tensor> forward(bool in_place = false) const;
  /// Launches, into tensors of the caller's.
  void forward(const std::vector<Tensor>& outputs) const;
  /// Launches what gives the inputs' `gradients` from the outputs' `grads`, where undefined tensors
  /// are unwanted or zero. It reads any of the `outputs` that spare it work.
  void backward(const std::vector<Tensor>& grads, const std::vector<Tensor>& gradients,
                const std::vector<Tensor>& outputs = {}) const;
  /// Both in one launch, which also writes those of the `outputs` that are defined.
  void forward_and_backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& grads,
                            const std::vector<Tensor>& gradients) const;
  /// For each input, the first whose gradient is the same tensor.
  std::vector<int> equal_gradients(const std::vector<Tensor>& grads) const;

  const std::vector<RowInput>& inputs() const;
  /// Whether an input is not broadcast, so that its gradient may overwrite it.
  bool has_all_rows(int input) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// A `RowMap` whose function has `count` results.
template <size_t count>
struct RowMapOf : RowMap {
  using RowMap::RowMap;
  static constexpr size_t results = count;
};

namespace detail {

template <class T>
constexpr size_t count_of = 1;
template <class T>
  requires requires { std::tuple_size<T>::value; }
constexpr size_t count_of<T> = std::tuple_size_v<T>;

template <class T>
Values values_in(const T& result) {
  if constexpr (std::convertible_to<T, Value>)
    return {result};
  else
    return std::apply([](const auto&... parts) { return Values{parts...}; }, result);
}

/// A kernel's function that gives a `RowMap`. It takes its tensors from a list that has a place for
/// each parameter, and its other arguments from the call's, `first` places further on.
using RowMapper = std::function<RowMap(const std::vector<Tensor>& tensors, int first)>;

KILN_API std::array<Kernel, 2> make_fused(const std::string& name,
                                          const std::vector<Parameter>& parameters,
                                          const std::vector<ParameterName>& names,
                                          std::vector<std::string> gradients, size_t results,
                                          const RowMapper& mapper);

/// How a parameter of type T is passed. `Kernel` is the type that the kernel's function would have.
template <class T>
struct FusedParameter {
  using Kernel = T;
  static T tensor_or_number(const Tensor&, int index) { return ParameterOf<T>::get(index); }
  static T value_or_number(const Value&, int index) { return ParameterOf<T>::get(index); }
};
template <class T>
  requires std::same_as<T, Tensor> || std::same_as<T, Value> || std::same_as<T, PerRow>
struct FusedParameter<T> {
  using Kernel = Tensor;
  static T tensor_or_number(const Tensor& tensor, int) { return tensor; }
  static T value_or_number(const Value& value, int) { return T{value}; }
};
template <class T>
  requires std::same_as<typename FusedParameter<T>::Kernel, Tensor>
struct FusedParameter<std::optional<T>> {
  using Kernel = std::optional<Tensor>;
  static std::optional<T> tensor_or_number(const Tensor& tensor, int) {
    return tensor.defined() ? std::optional<T>(tensor) : std::nullopt;
  }
  static std::optional<T> value_or_number(const Value& value, int) {
    return value.defined() ? std::optional<T>(T{value}) : std::nullopt;
  }
};

/// Calls `function` with `values`, but for its parameters that are numbers.
template <class Result, class... Parameters>
TileFunction on_values(std::function<Result(Parameters...)> function, int first) {
  return [=](const Values& values) {
    return [&]<size_t... i>(std::index_sequence<i...>) {
      // Braces fix the order of evaluation.
      return values_in(
          std::apply(function, std::tuple<std::remove_cvref_t<Parameters>...>{
                                   FusedParameter<std::remove_cvref_t<Parameters>>::value_or_number(
                                       values.at(i), first + i)...}));
    }(std::index_sequence_for<Parameters...>());
  };
}

template <class Result, class... Parameters>
std::array<Kernel, 2> fuse(const std::string& name, std::function<Result(Parameters...)> function,
                           const std::vector<ParameterName>& names,
                           const std::vector<std::string>& gradients) {
  const std::vector<Parameter> parameters{
      ParameterOf<typename FusedParameter<std::remove_cvref_t<Parameters>>::Kernel>::describe()...};
  const Location where = names.empty() ? Location::current() : names[0].where;
  return [&]<size_t... i>(std::index_sequence<i...>) {
    if constexpr (std::derived_from<Result, RowMap>) {
      const auto mapper = [=](const std::vector<Tensor>& tensors, int first) {
        return std::apply(function,
                          std::tuple<std::remove_cvref_t<Parameters>...>{
                              FusedParameter<std::remove_cvref_t<Parameters>>::tensor_or_number(
                                  tensors[i], first + i)...});
      };
      return make_fused(name, parameters, names, gradients, Result::results, mapper);
    } else {
      const auto mapper = [=](const std::vector<Tensor>& tensors, int first) {
        const std::vector<RowInput> inputs{
            RowInput(tensors[i], std::convertible_to<Parameters, std::optional<PerRow>>)...};
        return RowMap(inputs, on_values(function, first), {}, where);
      };
      return make_fused(name, parameters, names, gradients, count_of<Result>, mapper);
    }
  }(std::index_sequence_for<Parameters...>());
}

}  // namespace detail

/// A `RowMap` of a function that takes a `Value`, or an optional one, for each input, and gives one
/// or a tuple of them.
template <class Function>
auto row_map(std::vector<RowInput> inputs, Function function, RowMapOptions options = {},
             Location where = Location::current()) {
  using Result = typename decltype(std::function(function))::result_type;
  return RowMapOf<detail::count_of<Result>>(
      std::move(inputs), detail::on_values(std::function(function), 0), std::move(options), where);
}

/// A kernel with its backward kernel.
struct FusedKernel : Kernel {
  Kernel backward;
};

/// Defines NAME and NAME_backward, which gives the gradients of the tensors named in `gradients`,
/// or by default of all. `function` is of either kind:
///
/// - A function of one row. A `Value` or `PerRow` parameter, or an optional one, takes a tensor.
/// - A kernel's function that launches nothing, and returns a `row_map` of views of its tensors.
template <class Function>
FusedKernel define_fused(const std::string& name, Function function,
                         const std::vector<ParameterName>& names,
                         const std::vector<std::string>& gradients = {}) {
  const auto [forward, backward] = detail::fuse(name, std::function(function), names, gradients);
  return {detail::remember(forward, detail::abi_stamp),
          detail::remember(backward, detail::abi_stamp)};
}

}  // namespace kiln
