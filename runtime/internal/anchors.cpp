#include "runtime/internal/anchors.h"

#include <algorithm>

#include "runtime/internal/evaluator.h"

namespace kiln::detail {
namespace {

constexpr int unknown = -2;

int anchor_of(const Expr& e, std::span<const Expr> expressions, std::span<const int> anchors) {
  using enum Expr::Op;
  if (e.op == address) return e.a;
  const std::array operands{e.a, e.b, e.c};
  if (std::all_of(operands.begin(), operands.begin() + operand_count(e.op),
                  [&](ExprId id) { return anchors[id] == no_anchor; }))
    return no_anchor;
  const int a = anchors[e.a], b = anchors[e.b];
  if (a == unknown || b == unknown) return unknown;
  if ((e.op == add || e.op == sub) && b == no_anchor) return a;
  if (e.op == add && a == no_anchor) return b;
  const Expr& mask = expressions[e.b];
  const bool keeps_low_bits = mask.op == constant && mask.value >= 0 && mask.value < anchor_step;
  return e.op == bit_and && keeps_low_bits ? no_anchor : unknown;
}

}  // namespace

std::optional<std::vector<int>> anchors_of(const Plan& plan) {
  if (plan.launches.size() != 1) return {};
  std::vector<int> anchors;
  anchors.reserve(plan.expressions.size());
  for (const Expr& e : plan.expressions) anchors.push_back(anchor_of(e, plan.expressions, anchors));

  bool movable = true;
  const auto must_stay = [&](std::span<const ExprId> ids) {
    for (const ExprId id : ids) movable &= anchors[id] == no_anchor;
  };
  const Launch& launch = plan.launches[0];
  must_stay(plan.guards);
  must_stay(launch.grid);
  for (const Requirement& requirement : plan.requirements) must_stay({&requirement.condition, 1});
  for (const Output& output : plan.outputs) must_stay(output.shape);
  for (const Workspace& workspace : plan.workspaces) must_stay({&workspace.bytes, 1});
  for (const TensorMap& map : launch.tensor_maps) {
    must_stay(map.extents);
    must_stay(map.byte_strides);
  }
  std::vector<int> result;
  for (const auto [is_map, index] : launch.arguments) {
    result.push_back(anchors[is_map ? launch.tensor_maps[index].address : index]);
    movable &= result.back() != unknown;
  }
  return movable ? std::optional(result) : std::nullopt;
}

}  // namespace kiln::detail
