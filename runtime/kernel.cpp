#include "runtime/kernel.h"

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvtx.h"
#include "runtime/internal/framework_call.h"
#include "runtime/internal/launcher.h"
#include "runtime/internal/text.h"
#include "runtime/internal/variant_table.h"

namespace kiln {
namespace {

using detail::BoundCall;
using detail::Variant;
using detail::VariantTable;

/// A call with its variant.
struct Selection {
  Selection(VariantTable& table, const detail::Place& place, const Call& arguments)
      : call(table.interface(), arguments), executable(table.select(place, call, values)) {}

  std::vector<TensorView> outputs() const {
    std::vector<TensorView> views;
    for (int i = 0; i < std::ssize(executable.plan().outputs); ++i) {
      views.push_back(executable.output(i, values));
    }
    return views;
  }

  BoundCall call;
  detail::Values values;
  const detail::Executable& executable;
};

Device& device_for(const Call& call) {
  const auto is_on_gpu = [](const Argument& argument) {
    return argument.kind == Argument::Kind::tensor && argument.tensor.device >= 0;
  };
  for (const Argument& argument : call.positional)
    if (is_on_gpu(argument)) return cuda::current_gpu(argument.tensor.device);
  for (const Named& named : call.named)
    if (is_on_gpu(named.value)) return cuda::current_gpu(named.value.tensor.device);
  return cuda::current_gpu(0);
}

/// With `asks`, it launches only if the needs that it gives are none.
detail::Needs plan_and_launch(VariantTable& table, Device& device, void* stream, const Call& call,
                              const detail::Replay& replay, bool asks) {
  const BoundCall bound(table.interface(), call);
  check_devices(bound, device);
  detail::Values values;
  const detail::Executable& executable =
      table.select(detail::Place::for_launch(device), bound, values);
  if (asks) {
    detail::Needs needs{workspace_bytes(executable, bound, device, values)};
    for (int i = 0; i < bound.parameter_count(); ++i)
      needs.written_inputs |= uint64_t{executable.plan().signature[i].written} << i;
    if (needs.any()) return needs;
  }
  const cuda::NvtxRange range(table.interface().name.c_str());
  launch(executable, bound, device, stream, call.workspace, values, replay);
  return {};
}

detail::Needs start(VariantTable& table, Device& whole, void* stream, const Call& call, bool asks) {
  Device& device = whole.partition(stream);
  // A call that asks must not replay one that launched whatever its needs.
  const detail::Replay replay(2 * table.edition() + uint64_t{asks}, device, call);
  if (replay.run(table.interface().name.c_str(), stream)) return {};
  return plan_and_launch(table, device, stream, call, replay, asks);
}

}  // namespace

std::string describe(const Configuration& configuration) {
  std::string text;
  for (const auto& [name, value] : configuration) {
    text += detail::concat(text.empty() ? "" : " ", name, "=", value);
  }
  return text;
}

Kernel::Kernel(std::string name, std::vector<Parameter> parameters,
               std::shared_ptr<const detail::VariantSource> source)
    : table_(new VariantTable({std::move(name), std::move(parameters)}, std::move(source), {})) {}

Kernel::Kernel(std::string name, std::vector<Parameter> parameters,
               std::span<const std::shared_ptr<const Variant>> variants)
    : table_(new VariantTable({std::move(name), std::move(parameters)}, nullptr, variants)) {}

const std::string& Kernel::name() const { return table_->interface().name; }

std::span<const Parameter> Kernel::parameters() const { return table_->interface().parameters; }

Kernel Kernel::with(const Configuration& configuration) const {
  if (table_->source() == nullptr) detail::refuse(name(), " comes from a bundle, which is fixed");
  Kernel configured = *this;
  configured.table_ = table_->with(configuration);
  return configured;
}

void Kernel::launch(Stream stream, const Call& call) const {
  Device& device = stream.device != nullptr ? *stream.device : device_for(call);
  start(*table_, device, stream.handle, call, false);
}

detail::Needs detail::launch_unless_it_has_needs(const Kernel& kernel, Device& device, void* stream,
                                                 const Call& call) {
  return start(kernel.table(), device, stream, call, true);
}

std::vector<TensorView> Kernel::outputs(const Device& device, const Call& call) const {
  return Selection(*table_, device, call).outputs();
}

std::vector<TensorView> Kernel::outputs(std::string_view target, const Call& call) const {
  return Selection(*table_, target, call).outputs();
}

size_t Kernel::workspace_bytes(Device& device, const Call& call) const {
  Device& partition = device.partition(nullptr);
  Selection selection(*table_, detail::Place::for_launch(partition), call);
  return detail::workspace_bytes(selection.executable, selection.call, partition, selection.values);
}

Work Kernel::work(const Device& device, const Call& call) const {
  const Selection selection(*table_, device, call);
  const detail::Plan& plan = selection.executable.plan();
  Work work;
  if (plan.flops >= 0) work.flops = selection.values[plan.flops];
  if (plan.bytes >= 0) work.bytes = selection.values[plan.bytes];
  return work;
}

void Kernel::prepare(Device& device, const Call& call) const {
  Device& partition = device.partition(nullptr);
  Selection(*table_, detail::Place::for_launch(partition), call).executable.load(partition);
}

std::shared_ptr<const Variant> Kernel::variant(std::string_view target, const Call& call) const {
  return Selection(*table_, target, call).executable.variant();
}

std::vector<std::shared_ptr<const Variant>> Kernel::all_variants(std::string_view target,
                                                                 const Call& call) const {
  const Selection selection(*table_, target, call);
  if (table_->source() != nullptr) return table_->compile_all(target, selection.call);
  auto variants = known_variants();
  std::erase_if(variants, [&](const auto& variant) { return variant->target != target; });
  return variants;
}

std::vector<std::shared_ptr<const Variant>> Kernel::known_variants() const {
  return table_->variants();
}

std::string Kernel::ir(std::string_view target, const Call& call) const {
  if (table_->source() == nullptr)
    detail::refuse(name(), " comes from a bundle, which holds no IR");
  const BoundCall bound(table_->interface(), call);
  return table_->ir(target, bound);
}

}  // namespace kiln
