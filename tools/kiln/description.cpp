#include "tools/kiln/description.h"

#include <nlohmann/json.hpp>

#include "runtime/plan.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::ordered_json;
using detail::Expr;

Json describe(const Expr& e) {
  const std::string_view name = name_of(e.op);
  switch (e.op) {
    case Expr::Op::constant: return Json::array({name, e.value});
    case Expr::Op::sm_count: return Json::array({name});
    case Expr::Op::address:
    case Expr::Op::scalar:
    case Expr::Op::given:
    case Expr::Op::workspace:
    case Expr::Op::resident_blocks: return Json::array({name, e.a});
    case Expr::Op::select: return Json::array({name, e.a, e.b, e.c});
    default: return Json::array({name, e.a, e.b});
  }
}

Json describe(const std::string& name, const detail::ArgumentType& type,
              const Parameter* parameter) {
  Json json = {{"name", name}};
  if (type.kind == Argument::Kind::none) {
    json["kind"] = "absent";
  } else if (type.kind == Argument::Kind::tensor) {
    const detail::TensorClass& layout = type.layout;
    json.update({{"kind", parameter == nullptr ? "output" : "tensor"},
                 {"dtype", name_of(type.dtype)},
                 {"rank", type.rank},
                 {"written", type.written || parameter == nullptr},
                 {"unit_axis", layout.unit_axis},
                 {"aligned_base", layout.aligned_base},
                 {"aligned_strides", layout.aligned_strides},
                 {"aligned_extent", layout.aligned_extent},
                 {"small", layout.small}});
  } else if (parameter->kind == Parameter::Kind::scalar) {
    json.update({{"kind", "scalar"}, {"dtype", name_of(parameter->dtype)}});
  } else {
    const Argument& value = type.constant;
    json["kind"] = "constant";
    json["value"] = value.kind == Argument::Kind::real ? Json(value.real) : Json(value.integer);
  }
  return json;
}

Json describe(const detail::Launch& launch) {
  Json parameters = Json::array();
  for (const detail::KernelArgument& argument : launch.arguments) {
    if (!argument.is_tensor_map) {
      parameters.push_back({{"value", argument.index}});
      continue;
    }
    const detail::TensorMap& map = launch.tensor_maps[argument.index];
    parameters.push_back({{"tensor_map",
                           {{"dtype", name_of(map.dtype)},
                            {"address", map.address},
                            {"extents", map.extents},
                            {"byte_strides", map.byte_strides},
                            {"box", map.box},
                            {"sweeps", map.sweeps},
                            {"swizzle_bytes", map.swizzle_bytes}}}});
  }
  return {{"entry", launch.entry},
          {"grid", launch.grid},
          {"cluster", launch.cluster},
          {"block",
           {launch.threads / (launch.threads_y * launch.threads_z), launch.threads_y,
            launch.threads_z}},
          {"shared_bytes", launch.shared_bytes},
          {"cooperative", launch.cooperative},
          {"dependent", launch.dependent},
          {"beside_previous", launch.beside_previous},
          {"parameters", parameters}};
}

template <class Items, class Describe>
Json list_of(const Items& items, const Describe& describe_one) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(describe_one(item));
  return list;
}

}  // namespace

std::string describe_launches(const Kernel& kernel, const detail::Variant& variant) {
  const detail::Plan& plan = variant.plan;
  const std::span<const Parameter> parameters = kernel.parameters();
  Json arguments = Json::array();
  for (size_t i = 0; i < parameters.size(); ++i) {
    arguments.push_back(describe(parameters[i].name, plan.signature[i], &parameters[i]));
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    arguments.push_back(
        describe("output " + std::to_string(i), plan.signature[parameters.size() + i], nullptr));
    arguments.back()["shape"] = plan.outputs[i].shape;
  }
  const auto requirement = [](const detail::Requirement& r) -> Json {
    return {{"condition", r.condition}, {"message", r.message}};
  };
  const auto workspace = [](const detail::Workspace& w) -> Json {
    return {{"name", w.name}, {"bytes", w.bytes}, {"zeroed", w.zeroed}};
  };
  const auto described = [](const auto& item) { return describe(item); };
  // A reader of version 1 can still launch whatever has no box of variable size.
  int version = 1;
  for (const detail::Launch& launch : plan.launches)
    for (const detail::TensorMap& map : launch.tensor_maps)
      if (std::ranges::min(map.box) < 0) version = 2;
  const Json json = {{"version", version},
                     {"kernel", kernel.name()},
                     {"target", variant.target},
                     {"arguments", arguments},
                     {"expressions", list_of(plan.expressions, described)},
                     {"guards", plan.guards},
                     {"requirements", list_of(plan.requirements, requirement)},
                     {"workspaces", list_of(plan.workspaces, workspace)},
                     {"launches", list_of(plan.launches, described)}};
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace kiln::cli
