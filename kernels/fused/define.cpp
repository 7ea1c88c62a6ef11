// The two kernels of `define_fused`.
//
// A `RowMap` may be of views of the kernel's tensors. Their gradients are the same views of those
// tensors' gradients, so the backward kernel finds them by calling the function once more, on
// those.

#include <algorithm>
#include <map>

#include "kernels/fused.h"
#include "runtime/pairing.h"

namespace kiln::detail {
namespace {

using Tensors = std::vector<Tensor>;

constexpr const char* outputs_flag = "with_outputs";

struct Definition {
  std::vector<Parameter> parameters;
  std::vector<ParameterName> names;
  std::vector<std::string> gradients;
  int results = 0;
  RowMapper mapper;

  int size() const { return static_cast<int>(parameters.size()); }
  bool may_share() const { return gradients.size() > 1; }

  Tensors tensors(int first) const {
    Tensors found(size());
    for (int i = 0; i < size(); ++i)
      if (parameters[i].kind == Parameter::Kind::tensor)
        found[i] = tensor_parameter(first + i).value_or(Tensor());
    return found;
  }

  int index_of(const std::string& name) const {
    return static_cast<int>(std::ranges::find(names, name, &ParameterName::name) - names.begin());
  }
};

/// The inputs of `map` that are views of one argument.
std::vector<int> views_of(const RowMap& map, int argument) {
  std::vector<int> views;
  for (int i = 0; i < std::ssize(map.inputs()); ++i)
    if (const Tensor& view = map.inputs()[i].tensor;
        view.defined() && argument_of(view) == argument)
      views.push_back(i);
  return views;
}

/// Whether all inputs of rows are whole arguments, so that each block reads just what it
/// overwrites.
bool may_work_in_place(const RowMap& map, const Tensors& given) {
  return std::ranges::all_of(map.inputs(), [&](const RowInput& input) {
    const auto is_input = [&](const Tensor& t) {
      return t.defined() && &t.state() == &input.tensor.state();
    };
    return !input.tensor.defined() || input.is_per_row || std::ranges::any_of(given, is_input);
  });
}

void trace_forward(const Definition& d) {
  const Tensors given = d.tensors(0);
  const RowMap map = d.mapper(given, 0);
  map.forward(may_work_in_place(map, given));
}

/// The parameters are `grad`, the forward kernel's, and then `grad1`, `out1`, `grad2`, ...
void trace_backward(const Definition& d) {
  const Location where = d.names[0].where;
  const Tensors given = d.tensors(1);
  Tensors grads{tensor_parameter(0).value()}, outputs(1);
  for (int k = 1; k < d.results; ++k) {
    grads.push_back(tensor_parameter(d.size() + 2 * k - 1).value_or(Tensor()));
    outputs.push_back(tensor_parameter(d.size() + 2 * k).value_or(Tensor()));
  }
  const RowMap map = d.mapper(given, 1);
  for (const RowInput& input : map.inputs())
    require({!input.tensor.defined() || argument_of(input.tensor) >= 0, where},
            "define_fused: a row_map's inputs must be views of the kernel's own");
  const std::vector<int> equal = d.may_share() && flag_named(Pairing::share_flag)
                                     ? map.equal_gradients(grads)
                                     : std::vector<int>();

  Tensors swapped = given;
  std::map<int, int> output_of;  // For an input that is a whole argument.
  std::vector<int> written;
  for (int number = 0; number < std::ssize(d.gradients); ++number) {
    const int index = d.index_of(d.gradients[number]);
    const std::vector<int> views = views_of(map, 1 + index);
    const bool is_whole =
        views.size() == 1 && &map.inputs()[views[0]].tensor.state() == &given[index].state();
    if (is_whole && !equal.empty() && output_of.contains(equal[views[0]])) {
      output({0, output_of[equal[views[0]]]}, boolean);
      continue;
    }
    const bool in_place = is_whole && map.has_all_rows(views[0]) && may_work_in_place(map, given);
    const Tensor gradient = output_gradient(d.gradients[number], given[index], {in_place}, where);
    if (!gradient.defined()) continue;
    Value covered = 0;
    for (const int view : views) covered = covered + map.inputs()[view].tensor.numel();
    require({covered == gradient.numel(), where},
            "to have a gradient, each element of '" + d.gradients[number] +
                "' must be in exactly one input of the row_map");
    if (is_whole) output_of[views[0]] = number;
    written.insert(written.end(), views.begin(), views.end());
    swapped[index] = gradient;
  }
  const RowMap places = d.mapper(swapped, 1);
  Tensors gradients(map.inputs().size());
  for (const int view : written) gradients[view] = places.inputs().at(view).tensor;
  if (!flag_named(outputs_flag)) return map.backward(grads, gradients, outputs);
  map.forward_and_backward(map.declare_outputs(may_work_in_place(map, given)), grads, gradients);
}

}  // namespace

std::array<Kernel, 2> make_fused(const std::string& name, const std::vector<Parameter>& parameters,
                                 const std::vector<ParameterName>& names,
                                 std::vector<std::string> gradients, size_t results,
                                 const RowMapper& mapper) {
  if (gradients.empty())
    for (size_t i = 0; i < std::min(parameters.size(), names.size()); ++i)
      if (parameters[i].kind == Parameter::Kind::tensor) gradients.push_back(names[i].name);
  const auto d = std::make_shared<const Definition>(
      Definition{parameters, names, gradients, static_cast<int>(results), mapper});
  const Kernel forward = make_kernel(name, parameters, names, [d] { trace_forward(*d); });

  const Location where = names.empty() ? Location::current() : names[0].where;
  std::vector<Parameter> all{ParameterOf<Tensor>::describe()};
  std::vector<ParameterName> all_names{{"grad", where}};
  all.insert(all.end(), parameters.begin(), parameters.end());
  all_names.insert(all_names.end(), names.begin(), names.end());
  for (size_t k = 1; k < results; ++k) {
    for (const std::string stem : {"grad", "out"}) {
      all.push_back(ParameterOf<std::optional<Tensor>>::describe());
      all_names.emplace_back((stem + std::to_string(k)).c_str(), where);
    }
  }
  if (d->may_share()) {
    all.push_back(ParameterOf<bool>::describe());
    all_names.emplace_back(std::string(Pairing::share_flag).c_str(), false, where);
  }
  all.push_back(ParameterOf<bool>::describe());
  all_names.emplace_back(outputs_flag, false, where);
  return {forward, make_backward(forward, all, all_names, gradients, [d] { trace_backward(*d); })};
}

}  // namespace kiln::detail
