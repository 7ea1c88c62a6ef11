#include "tools/kiln/embedding.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/bundle.h"
#include "runtime/error.h"
#include "runtime/plan.h"

namespace kiln::cli {
namespace {

using Kind = Parameter::Kind;

constexpr std::string_view keywords =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t"
    " char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr"
    " constinit continue decltype default delete do double dynamic_cast else enum explicit export"
    " extern false float for friend goto if inline int long mutable namespace new noexcept not"
    " not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires"
    " return short signed sizeof static static_assert static_cast struct switch template this"
    " thread_local throw true try typedef typeid typename union unsigned using virtual void"
    " volatile wchar_t while xor xor_eq ";

/// Hands out C++ identifiers that are distinct within one scope.
class Scope {
 public:
  explicit Scope(std::set<std::string> taken) : taken_(std::move(taken)) {}

  std::string name_for(std::string name) {
    std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    if (name.empty() || std::isdigit(name[0]) != 0) name.insert(0, "k");
    if (keywords.find(" " + name + " ") != std::string_view::npos) name += '_';
    while (!taken_.insert(name).second) name += '_';
    return name;
  }

 private:
  std::set<std::string> taken_;
};

std::string literal(std::string_view bytes) {
  std::string text = "\"";
  for (const unsigned char c : bytes) {
    const bool plain = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    text += plain ? std::string(1, static_cast<char>(c)) : fmt::format("\\{:03o}", c);
  }
  return text + '"';
}

std::string type_of(const Parameter& parameter) {
  const DType dtype = parameter.dtype;
  switch (parameter.kind) {
    case Kind::tensor: return "kiln::TensorView";
    case Kind::integer: return "std::int64_t";
    case Kind::real: return "double";
    case Kind::flag: return "bool";
    case Kind::dtype: return "kiln::DType";
    case Kind::scalar: break;
  }
  if (!is_integer(dtype)) return dtype == boolean ? "bool" : dtype == f64 ? "double" : "float";
  return fmt::format("std::{}int{}_t", is_signed(dtype) ? "" : "u", 8 * size_of(dtype));
}

std::string default_of(const Parameter& parameter) {
  const Argument& value = parameter.default_value;
  if (value.kind == Argument::Kind::real) {
    if (std::isfinite(value.real)) return fmt::format("{:#}", value.real);
    return fmt::format("{}std::numeric_limits<double>::{}()", value.real < 0 ? "-" : "",
                       std::isnan(value.real) ? "quiet_NaN" : "infinity");
  }
  if (parameter.kind == Kind::dtype) {
    const auto dtype = static_cast<DType>(value.integer);
    return fmt::format("kiln::{}", dtype == boolean ? "boolean" : name_of(dtype));
  }
  if (type_of(parameter) == "bool") return value.integer != 0 ? "true" : "false";
  return value.integer == INT64_MIN ? "INT64_MIN" : std::to_string(value.integer);
}

std::string function_for(const Kernel& kernel, const std::string& name, size_t index,
                         size_t outputs) {
  Scope scope({"stream", "workspace", "kernels", "kiln", "std"});
  std::vector<std::string> declared{"kiln::Stream stream"}, optional, passed{"stream"};
  for (const Parameter& parameter : kernel.parameters()) {
    const std::string variable = scope.name_for(parameter.name), type = type_of(parameter);
    std::string value = variable;
    if (!parameter.has_default) {
      const bool is_tensor = parameter.kind == Kind::tensor;
      declared.push_back((is_tensor ? "const " + type + "& " : type + " ") + variable);
      passed.push_back(variable);
      continue;
    }
    if (parameter.default_value.kind == Argument::Kind::none) {
      optional.push_back(fmt::format("const std::optional<{}>& {} = {{}}", type, variable));
      value = fmt::format("{0} ? kiln::Argument(*{0}) : kiln::Argument()", variable);
    } else {
      optional.push_back(fmt::format("{} {} = {}", type, variable, default_of(parameter)));
    }
    passed.push_back(fmt::format("kiln::Named{{{}, {}}}", literal(parameter.name), value));
  }
  for (size_t i = 0; i < outputs; ++i) {
    passed.push_back(scope.name_for(outputs == 1 ? "output" : fmt::format("output{}", i)));
    declared.push_back("const kiln::TensorView& " + passed.back());
  }
  declared.insert(declared.end(), optional.begin(), optional.end());
  return fmt::format(
      "\ninline void {}(\n    {},\n    kiln::WorkspaceView workspace = {{}}) {{\n"
      "  kernels().kernels()[{}]({}, workspace);\n}}\n",
      name, fmt::join(declared, ",\n    "), index, fmt::join(passed, ", "));
}

}  // namespace

Embedding embed(std::string_view bundle, const std::string& stem) {
  const std::string header_name = stem + ".h", space = Scope({"kiln", "std"}).name_for(stem);
  if (stem.empty() || literal(stem).size() != stem.size() + 2) {
    throw Error("'" + stem + "' cannot name a header");
  }
  constexpr std::string_view notice = "// Written by `kiln compile`. Do not edit.\n";
  Embedding files;
  files.header = fmt::format(
      "{}#pragma once\n\n#include <cstdint>\n#include <limits>\n#include <optional>\n\n"
      "#include \"kiln/runtime/module.h\"\n\nnamespace {} {{\n\n"
      "/// The kernels themselves, for queries such as `outputs` and `prepare`.\n"
      "const kiln::Module& kernels();\n",
      notice, space);
  Scope scope({"kernels", "kiln", "std"});
  const Module module = parse_bundle(bundle);
  for (size_t i = 0; i < module.kernels().size(); ++i) {
    const Kernel& kernel = module.kernels()[i];
    std::set<size_t> output_counts;
    for (const auto& variant : kernel.known_variants()) {
      output_counts.insert(variant->plan.outputs.size());
    }
    const std::string name = scope.name_for(kernel.name());
    for (const size_t outputs : output_counts)
      files.header += function_for(kernel, name, i, outputs);
  }
  files.header += fmt::format("\n}}  // namespace {}\n", space);

  files.source = fmt::format(
      "{}#include \"{}\"\n\n#include \"kiln/runtime/bundle.h\"\n\n"
      "const kiln::Module& {}::kernels() {{\n  static constexpr char bytes[] =",
      notice, header_name, space);
  constexpr size_t line = 256;
  for (size_t at = 0; at < bundle.size(); at += line) {
    files.source += "\n" + literal(bundle.substr(at, line));
  }
  files.source +=
      ";\n  static const kiln::Module parsed = kiln::parse_bundle({bytes, sizeof bytes - 1});\n"
      "  return parsed;\n}\n";
  return files;
}

}  // namespace kiln::cli
