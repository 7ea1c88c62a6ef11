#include "tools/kiln/inputs.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "runtime/error.h"
#include "tools/kiln/command_line.h"
#include "tools/kiln/safetensors.h"

namespace kiln::cli {
namespace {

using Kind = Parameter::Kind;

TensorView dense_view(DType dtype, const std::vector<int64_t>& shape, bool transposed) {
  element_count(shape);
  TensorView view{.dtype = dtype, .rank = static_cast<int>(shape.size())};
  if (transposed && view.rank < 2) throw Error("only a tensor of two or more axes takes T");
  std::ranges::copy(shape, view.shape.begin());
  int64_t stride = 1;
  for (int i = 0; i < view.rank; ++i) {
    const int axis = view.rank - 1 - (transposed && i < 2 ? 1 - i : i);
    view.strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return view;
}

bool is_description(const std::string& word) {
  return word.find('[') != std::string::npos && (word.ends_with(']') || word.ends_with("]T"));
}

int64_t parse_extent(const std::string& text) {
  const int64_t extent = parse_integer(text).value_or(-1);
  if (extent < 0) throw Error("'" + text + "' is not an extent");
  return extent;
}

TensorView parse_description(const std::string& word, const std::string& parameter,
                             std::vector<SizeRange>* ranges) try {
  const size_t open = word.find('[');
  const std::optional<DType> dtype = dtype_named(word.substr(0, open));
  if (!dtype) throw Error("unknown dtype '" + word.substr(0, open) + "'");
  std::vector<int64_t> shape;
  const std::string extents = word.substr(open + 1, word.rfind(']') - open - 1);
  std::istringstream list(extents.empty() ? "" : extents + ",");
  for (std::string text; std::getline(list >> std::ws, text, ',');) {
    if (const size_t dots = text.find(".."); dots != std::string::npos) {
      if (ranges == nullptr) throw Error("only a bundle takes a range of sizes");
      ranges->push_back(
          {parameter, static_cast<int>(shape.size()), parse_extent(text.substr(0, dots))});
      text.erase(0, dots + 2);
    }
    shape.push_back(parse_extent(text));
  }
  return dense_view(*dtype, shape, word.ends_with('T'));
} catch (const Error& error) {
  throw Error(word + ": " + error.what());
}

bool takes_flag(const Parameter& parameter) {
  return parameter.kind == Kind::flag ||
         (parameter.kind == Kind::scalar && parameter.dtype == boolean);
}

bool is_seed(const Parameter& parameter) {
  return parameter.kind == Kind::scalar && parameter.name == "seed";
}

Argument parse_number(const Parameter& parameter, const std::string& text) {
  const char* expected = "an integer";
  if (parameter.kind == Kind::dtype) {
    if (const auto dtype = dtype_named(text)) return *dtype;
    expected = "a dtype such as bf16";
  } else if (takes_flag(parameter)) {
    if (text == "true" || text == "True" || text == "1") return true;
    if (text == "false" || text == "False" || text == "0") return false;
    expected = "true or false";
  } else if (parameter.kind == Kind::real ||
             (parameter.kind == Kind::scalar && is_float(parameter.dtype))) {
    if (const auto real = parse_real(text)) return *real;
    expected = "a number";
  } else if (const auto integer = parse_integer(text)) {
    return *integer;
  }
  throw Error(parameter.name + " takes " + expected + ", not '" + text + "'");
}

Input parse_input(const Parameter& parameter, const std::string& text, std::optional<DType> dtype,
                  std::vector<SizeRange>* ranges) {
  Input input{.name = parameter.name};
  const std::optional<TensorInFile> in_file = TensorInFile::from(text);
  if (parameter.kind != Kind::tensor) {
    input.value = parse_number(parameter, text);
  } else if (!in_file && is_description(text)) {
    input.value = parse_description(text, parameter.name, ranges);
    if (dtype && is_float(input.value.tensor.dtype)) input.value.tensor.dtype = *dtype;
  } else {
    input.contents = in_file ? read_safetensors(*in_file, parameter.name) : read_npy(text);
    if (dtype && is_float(input.contents->dtype)) input.contents = convert(*input.contents, *dtype);
    input.value = dense_view(input.contents->dtype, input.contents->shape, false);
  }
  return input;
}

std::string default_text(const Parameter& parameter) {
  const Argument& value = parameter.default_value;
  if (value.kind == Argument::Kind::none) return "none";
  if (parameter.kind == Kind::dtype) return std::string(name_of(static_cast<DType>(value.integer)));
  if (takes_flag(parameter)) return value.integer != 0 ? "true" : "false";
  if (value.kind == Argument::Kind::integer) return std::to_string(value.integer);
  return (std::ostringstream() << value.real).str();
}

}  // namespace

std::vector<Input> parse_inputs(const Kernel& kernel, std::span<const std::string> words,
                                std::optional<DType> dtype, std::vector<SizeRange>* ranges) {
  const std::span<const Parameter> parameters = kernel.parameters();
  std::vector<std::optional<std::string>> settings(parameters.size());
  std::vector<std::string> positional;
  for (const std::string& word : words) {
    if (!is_setting(word)) {
      positional.push_back(word);
      continue;
    }
    const std::string key = word.substr(0, word.find('='));
    const auto parameter = std::ranges::find(parameters, key, &Parameter::name);
    if (parameter == parameters.end())
      throw Error("unknown key '" + key + "' for " + signature(kernel));
    std::optional<std::string>& setting = settings[parameter - parameters.begin()];
    if (setting) throw Error(key + " is given twice");
    setting = word.substr(key.size() + 1);
  }

  std::vector<Input> inputs;
  auto next = positional.begin();
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!settings[i] && parameters[i].has_default) continue;
    // Where the tensors' values are made up, so is a seed.
    if (!settings[i] && next == positional.end() && is_seed(parameters[i]) &&
        std::ranges::none_of(inputs, [](const Input& input) { return input.contents.has_value(); }))
      settings[i] = "0";
    if (!settings[i] && next == positional.end())
      throw Error(signature(kernel) + " is missing its input " + parameters[i].name);
    inputs.push_back(
        parse_input(parameters[i], settings[i] ? *settings[i] : *next++, dtype, ranges));
    inputs.back().named = settings[i].has_value();
  }
  if (next != positional.end())
    throw Error(signature(kernel) + " has no place for the input " + *next);
  return inputs;
}

std::vector<Array> upload_files(std::vector<Input>& inputs, Device& device) {
  std::vector<Array> arrays;
  for (Input& input : inputs) {
    if (!input.contents) continue;
    const HostTensor host = *std::exchange(input.contents, std::nullopt);
    arrays.push_back(
        Array::from_bytes(device, host.dtype, host.shape, std::as_bytes(std::span(host.bytes))));
    input.value = arrays.back();
  }
  return arrays;
}

OwnedCall::OwnedCall(const std::vector<Input>& inputs) {
  for (const Input& input : inputs) {
    if (input.named)
      named.push_back({input.name, input.value});
    else
      positional.push_back(input.value);
  }
}

std::vector<int64_t> shape_of(const TensorView& tensor) {
  return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank};
}

size_t bytes_of(const TensorView& tensor) {
  return element_count(shape_of(tensor)) * size_of(tensor.dtype);
}

std::string signature(const Kernel& kernel) {
  std::string list;
  for (const Parameter& parameter : kernel.parameters()) {
    list += (list.empty() ? "" : ", ") + parameter.name;
    if (parameter.has_default) list += "=" + default_text(parameter);
  }
  return kernel.name() + "(" + list + ")";
}

}  // namespace kiln::cli
