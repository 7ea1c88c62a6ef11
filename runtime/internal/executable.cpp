#include "runtime/internal/executable.h"

#include <algorithm>

#include "runtime/internal/anchors.h"
#include "runtime/internal/clusters.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

const Plan& validated(const Interface& interface, const Plan* plan) {
  try {
    validate(*plan, interface.parameters);
  } catch (const Error& error) {
    refuse(interface.name, ": ", error.what());
  }
  return *plan;
}

}  // namespace

LaunchConfig config_of(const Launch& launch) {
  LaunchConfig config;
  config.block[0] = launch.threads / (launch.threads_y * launch.threads_z);
  config.block[1] = launch.threads_y;
  config.block[2] = launch.threads_z;
  std::copy(launch.cluster.begin(), launch.cluster.end(), config.cluster.begin());
  config.grid = config.cluster;
  config.shared_bytes = launch.shared_bytes;
  config.cooperative = launch.cooperative;
  config.dependent = launch.dependent;
  return config;
}

bool is_empty(const TensorMap& map, const Values& values) {
  return std::ranges::any_of(map.extents, [&](ExprId id) { return values[id] <= 0; });
}

Loaded load_variant(const Variant& variant, Device& device) {
  const Plan& plan = variant.plan;
  Loaded loaded{.device_serial = device.serial(), .sm_count = device.sm_count()};
  for (const Launch& launch : plan.launches) {
    const auto is_its_count = [&](const Expr& e) {
      return e.op == Expr::Op::resident_blocks && e.a == std::ssize(loaded.functions);
    };
    const bool is_wide = blocks_in_cluster(launch) > narrowest_cluster_limit;
    const bool is_counted = is_wide || std::ranges::any_of(plan.expressions, is_its_count);
    const std::string_view cubin = variant.cubin_of(loaded.functions.size());
    const Function function = loaded.functions.emplace_back(
        device.load(variant.ptx, cubin, launch.entry, launch.shared_bytes));
    const int blocks = loaded.resident_blocks.emplace_back(
        is_counted ? device.resident_blocks(function, config_of(launch)) : 0);
    if (!is_counted || blocks > 0) continue;
    // A grid of no blocks would be skipped in silence.
    if (!is_wide) refuse(launch.entry, ": not one block or cluster of it fits on ", device.name());
    loaded.clusters_fit = false;
  }
  return loaded;
}

Executable::Executable(const Interface& interface, std::shared_ptr<const Variant> variant,
                       Matching matching, bool checked, uint64_t only_on,
                       std::optional<Loaded> loaded)
    : variant_(std::move(variant)),
      matching_(matching),
      checked_(checked),
      only_on_(only_on),
      evaluator_(validated(interface, &plan())),
      anchors_(anchors_of(plan())) {
  for (const ArgumentType& type : plan().signature) {
    const size_t index = keys_.size();
    keys_.push_back(
        key_of(index < interface.parameters.size() ? &interface.parameters[index] : nullptr, type));
  }
  const std::vector<Stage> stages = stages_of(plan().expressions);
  for (const Requirement& requirement : plan().requirements) {
    requirements_[static_cast<int>(stages[requirement.condition])].push_back(&requirement);
  }
  if (loaded) loaded_.append(std::move(*loaded));
}

bool Executable::accepts(const BoundCall& call, int index) const {
  if (call.keys()[index] == keys_[index]) return true;
  const ArgumentType& type = plan().signature[index];
  if (matching_ == Matching::exact || type.kind != Argument::Kind::tensor) return false;
  const TensorView& tensor = call.tensor(index);
  return call.is_tensor(index) && tensor.dtype == type.dtype && tensor.rank == type.rank &&
         satisfies(tensor, call.geometry(index), type.layout);
}

bool Executable::has_type_of_output(const BoundCall& call, int index) const {
  const ArgumentType& type = plan().signature[index];
  return index < call.size() && call.tensor(index).dtype == type.dtype &&
         call.tensor(index).rank == type.rank;
}

bool Executable::serves(const BoundCall& call, Values& values) const {
  for (int i = 0; i < call.parameter_count(); ++i) {
    if (!accepts(call, i)) return false;
  }
  for (int i = call.parameter_count(); i < std::ssize(keys_); ++i) {
    if (!has_type_of_output(call, i)) return serves_incomplete(call, values);
  }
  return serves_complete(call, values);
}

bool Executable::serves_complete(const BoundCall& call, Values& values) const {
  for (int i = call.parameter_count(); i < std::ssize(keys_); ++i) {
    if (!accepts(call, i)) return false;
  }
  evaluator_.run(Stage::arguments, {call.interface().parameters.data(), call.arguments().data()},
                 values);
  return std::all_of(plan().guards.begin(), plan().guards.end(),
                     [&](ExprId guard) { return values[guard] != 0; });
}

bool Executable::serves_incomplete(const BoundCall& call, Values& values) const {
  const int first = call.parameter_count();
  BoundCall complete(call, first);
  for (int i = first; i < std::ssize(keys_); ++i) {
    complete.set_output(i, has_type_of_output(call, i) ? call.tensor(i) : TensorView{});
  }
  // One output's shape may read an earlier output, so they are found in turn.
  const Environment environment{call.interface().parameters.data(), complete.arguments().data()};
  for (int i = first; i < std::ssize(keys_); ++i) {
    if (has_type_of_output(call, i)) continue;
    evaluator_.run(Stage::arguments, environment, values);
    if (!complete.set_output(i, output(i - first, values))) {
      // No variant takes an impossible shape. If this plan applies, `check` says what is wrong.
      return std::all_of(plan().guards.begin(), plan().guards.end(),
                         [&](ExprId guard) { return values[guard] != 0; });
    }
  }
  return serves_complete(complete, values);
}

int Executable::first_mismatch(const BoundCall& call) const {
  for (int i = 0; i < std::min<int>(call.size(), std::ssize(keys_)); ++i) {
    if (!accepts(call, i)) return i;
  }
  return -1;
}

TensorView Executable::output(int index, const Values& values) const {
  const Output& output = plan().outputs[index];
  std::array<int64_t, max_rank> shape{};
  for (size_t axis = 0; axis < output.shape.size(); ++axis)
    shape[axis] = values[output.shape[axis]];
  return row_major(nullptr, output.dtype, std::span(shape.data(), output.shape.size()));
}

void Executable::check_requirements(Stage stage, const BoundCall& call,
                                    const Values& values) const {
  for (const Requirement* requirement : requirements_[static_cast<int>(stage)]) {
    if (values[requirement->condition] != 0) continue;
    const std::string inputs = call.describe_inputs();
    refuse(requirement->message, inputs.empty() ? "" : "\n  ", inputs);
  }
}

void Executable::check(const BoundCall& call, const Values& values) const {
  check_requirements(Stage::arguments, call, values);
  const Interface& interface = call.interface();
  const int outputs = static_cast<int>(plan().outputs.size());
  if (call.size() > call.parameter_count() + outputs) {
    refuse(interface.name, " has ", outputs, outputs == 1 ? " output" : " outputs", ", but ",
           call.size() - call.parameter_count(), " tensors follow its inputs",
           "\n  a parameter that has a default is passed by name");
  }
  for (int k = 0; k < outputs; ++k) {
    const int index = call.parameter_count() + k;
    if (index >= call.size()) {
      TensorView wanted = output(k, values);
      if (canonicalize(wanted).valid) continue;
      refuse(interface.name, ": ", interface.label(index), " would be ", describe(wanted),
             ", which no memory can hold\n  ", call.describe_inputs());
    }
    const std::vector<ExprId>& shape = plan().outputs[k].shape;
    const TensorView& passed = call.tensor(index);
    if (!has_type_of_output(call, index) ||
        !std::equal(shape.begin(), shape.end(), passed.shape.begin(),
                    [&](ExprId id, int64_t extent) { return values[id] == extent; })) {
      refuse(interface.name, ": ", interface.label(index), " must be ", describe(output(k, values)),
             ", not ", describe(passed), "\n  ", call.describe_inputs());
    }
  }
}

void Executable::advance(Stage stage, const BoundCall& call, const Environment& environment,
                         Values& values) const {
  evaluator_.run(stage, environment, values);
  check_requirements(stage, call, values);
}

bool Executable::suits(Device* device) const {
  if (only_on_ != 0) return device != nullptr && device->serial() == only_on_;
  return device == nullptr || widest_cluster(plan()) <= narrowest_cluster_limit ||
         load(*device).clusters_fit;
}

const Loaded& Executable::load(Device& device) const {
  const auto on_device = [&](const Loaded& l) { return l.device_serial == device.serial(); };
  if (const Loaded* loaded = loaded_.find(on_device)) return *loaded;
  const std::lock_guard lock(load_mutex_);
  if (const Loaded* loaded = loaded_.find(on_device)) return *loaded;
  return loaded_.append(load_variant(*variant_, device));
}

}  // namespace kiln::detail
