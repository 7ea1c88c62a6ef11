#include "runtime/internal/evaluator.h"

#include <algorithm>
#include <bit>

#include "runtime/internal/geometry.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

using enum Expr::Op;

int64_t scalar_bits(const Parameter& parameter, const Argument& argument) {
  const bool is_real = argument.kind == Argument::Kind::real;
  if (parameter.kind == Parameter::Kind::scalar && is_float(parameter.dtype)) {
    int64_t bits = 0;
    encode(parameter.dtype, is_real ? argument.real : static_cast<double>(argument.integer), &bits);
    return bits;
  }
  return is_real ? std::bit_cast<int64_t>(argument.real) : argument.integer;
}

[[gnu::always_inline]] inline int64_t value_of(const Expr& e, const Environment& in,
                                               const int64_t* v) {
  const auto bits = [v](ExprId id) { return static_cast<uint64_t>(v[id]); };
  switch (e.op) {
    case constant: return e.value;
    case address: return reinterpret_cast<intptr_t>(in.arguments[e.a].tensor.data);
    case extent: return in.arguments[e.a].tensor.shape[e.b];
    case stride: return in.arguments[e.a].tensor.strides[e.b];
    case scalar: return scalar_bits(in.parameters[e.a], in.arguments[e.a]);
    case workspace: return in.workspaces[e.a];
    case sm_count: return in.sm_count;
    case resident_blocks: return in.resident_blocks[e.a];
    case add: return bits(e.a) + bits(e.b);
    case sub: return bits(e.a) - bits(e.b);
    case mul: return bits(e.a) * bits(e.b);
    // The lowest integer divided by -1 would trap.
    case div: return v[e.b] == 0 ? 0 : v[e.b] == -1 ? -bits(e.a) : v[e.a] / v[e.b];
    case rem: return v[e.b] == 0 || v[e.b] == -1 ? 0 : v[e.a] % v[e.b];
    case min: return std::min(v[e.a], v[e.b]);
    case max: return std::max(v[e.a], v[e.b]);
    case bit_and: return v[e.a] & v[e.b];
    case bit_or: return v[e.a] | v[e.b];
    case bit_xor: return v[e.a] ^ v[e.b];
    case shift_left: return bits(e.b) < 64 ? bits(e.a) << bits(e.b) : 0;
    case shift_right: return v[e.a] >> std::min<uint64_t>(bits(e.b), 63);
    case equal: return v[e.a] == v[e.b];
    case less: return v[e.a] < v[e.b];
    case select: return v[e.a] != 0 ? v[e.b] : v[e.c];
    case given: return in.arguments[e.a].kind != Argument::Kind::none;
  }
  return 0;
}

/// Which expressions the plan's other members name.
std::vector<bool> results_of(const Plan& plan) {
  std::vector<bool> named(plan.expressions.size());
  const auto note = [&](std::span<const ExprId> ids) {
    for (const ExprId id : ids)
      if (id >= 0) named[id] = true;
  };
  note(plan.guards);
  note(std::array{plan.flops, plan.bytes});
  for (const Requirement& requirement : plan.requirements) named[requirement.condition] = true;
  for (const Output& output : plan.outputs) note(output.shape);
  for (const Workspace& scratch : plan.workspaces) named[scratch.bytes] = true;
  for (const Launch& launch : plan.launches) {
    note(launch.grid);
    for (const KernelArgument& argument : launch.arguments)
      if (!argument.is_tensor_map) named[argument.index] = true;
    for (const TensorMap& map : launch.tensor_maps) {
      named[map.address] = true;
      note(map.extents);
      note(map.byte_strides);
    }
  }
  return named;
}

}  // namespace

int operand_count(Expr::Op op) { return op == select ? 3 : op >= add && op < select ? 2 : 0; }

std::vector<Stage> stages_of(std::span<const Expr> expressions) {
  std::vector<Stage> stages;
  for (const Expr& e : expressions) {
    Stage stage = Stage::arguments;
    if (e.op == sm_count || e.op == resident_blocks) stage = Stage::device;
    if (e.op == workspace) stage = Stage::workspace;
    const std::array operands{e.a, e.b, e.c};
    for (int i = 0; i < operand_count(e.op); ++i) stage = std::max(stage, stages[operands[i]]);
    stages.push_back(stage);
  }
  return stages;
}

Evaluator::Evaluator(const Plan& plan) {
  const std::vector<Stage> stages = stages_of(plan.expressions);
  std::vector<bool> wanted = results_of(plan), follows_sizes;
  for (ExprId id = 0; id < std::ssize(plan.expressions); ++id) {
    const Expr& e = plan.expressions[id];
    const std::array all{e.a, e.b, e.c};
    const auto operands = std::span(all).first(operand_count(e.op));
    follows_sizes.push_back(
        stages[id] == Stage::arguments && e.op != address &&
        std::ranges::all_of(operands, [&](ExprId operand) { return follows_sizes[operand]; }));
    constants_.push_back(e.value);
    if (!follows_sizes[id]) {
      steps_[static_cast<int>(stages[id])].push_back({e, id});
      for (const ExprId operand : operands) wanted[operand] = true;
    } else if (e.op != constant) {
      (operands.empty() ? sizes_ : from_sizes_).push_back({e, id});
    }
  }
  constexpr size_t cheap_steps = 24;
  if (from_sizes_.size() <= cheap_steps) return;
  for (const Step& size : sizes_) {
    remembered_.push_back(size.result);
    wanted[size.result] = false;
  }
  for (ExprId id = 0; id < std::ssize(wanted); ++id)
    if (wanted[id] && follows_sizes[id]) remembered_.push_back(id);
  // An entry's last element says whether it is filled.
  recent_.emplace(std::vector<int64_t>(remembered_.size() + 1));
}

void Evaluator::run(const std::vector<Step>& steps, const Environment& environment,
                    Values& values) {
  for (const Step& step : steps) {
    values[step.result] = value_of(step.expression, environment, values.data());
  }
}

void Evaluator::compute_from_sizes(const Environment& environment, Values& values) const {
  std::ranges::copy(constants_, values.begin());
  run(sizes_, environment, values);
  run(from_sizes_, environment, values);
}

bool Evaluator::recall_sizes(const Environment& environment, Values& values) const {
  run(sizes_, environment, values);
  uint64_t hash = 0;
  for (const Step& size : sizes_) hash = mix(hash, values[size.result]);
  return recent_->use(hash, [&](std::vector<int64_t>& entry) {
    const auto is_same = [&](const Step& size, int64_t known) {
      return values[size.result] == known;
    };
    if (entry.back() != 0 && std::equal(sizes_.begin(), sizes_.end(), entry.begin(), is_same)) {
      for (size_t i = sizes_.size(); i < remembered_.size(); ++i) values[remembered_[i]] = entry[i];
      return;
    }
    compute_from_sizes(environment, values);
    std::ranges::transform(remembered_, entry.begin(), [&](ExprId id) { return values[id]; });
    entry.back() = 1;
  });
}

void Evaluator::run(Stage stage, const Environment& environment, Values& values) const {
  if (stage == Stage::arguments && !(recent_ && recall_sizes(environment, values)))
    compute_from_sizes(environment, values);
  run(steps_[static_cast<int>(stage)], environment, values);
}

int64_t evaluate(std::span<const Expr> expressions, ExprId id,
                 std::span<const Parameter> parameters, std::span<const Argument> arguments) {
  std::vector<bool> needed(id + 1);
  needed[id] = true;
  for (ExprId at = id; at >= 0; --at) {
    if (!needed[at]) continue;
    const Expr& e = expressions[at];
    const std::array operands{e.a, e.b, e.c};
    for (int i = 0; i < operand_count(e.op); ++i) needed[operands[i]] = true;
    if (e.op >= workspace && e.op <= resident_blocks) {
      refuse("a value that depends on the device or on workspace is not known until the launch");
    }
    if (e.op >= address && e.op <= scalar && e.a >= std::ssize(arguments)) {
      fail("internal error: an expression reads argument ", e.a, ", which was not passed");
    }
  }

  std::vector<Argument> canonical(arguments.begin(), arguments.end());
  for (Argument& argument : canonical) canonicalize(argument.tensor);
  const Environment environment{.parameters = parameters.data(), .arguments = canonical.data()};
  std::vector<int64_t> values(id + 1);
  for (ExprId at = 0; at <= id; ++at) {
    if (needed[at]) values[at] = value_of(expressions[at], environment, values.data());
  }
  return values[id];
}

}  // namespace kiln::detail
