#include "dsl/core/returned.h"

#include "dsl/trace/view.h"

namespace kiln::detail {

namespace {

bool is_all_of(const Tensor& tensor, const Tensor& output) {
  const TensorState &view = tensor.state(), &whole = output.state();
  const auto same_axis = [&](int mode) {
    const int own = view.sole_axis(mode);
    return own >= 0 && view.axes[own].order == mode &&
           view.axes[own].is_whole(whole.extent(mode)) &&
           is_same(view.extent(mode), whole.extent(mode));
  };
  const auto is_memory = [](const Axis& axis) { return axis.order != Axis::not_memory; };
  return &view == &whole ||
         (view.is_global() && view.resource == whole.resource && view.dtype == whole.dtype &&
          tensor.rank() == output.rank() && llvm::count_if(view.axes, is_memory) == output.rank() &&
          is_same(view.address, whole.address) &&
          llvm::all_of(llvm::seq(output.rank()), same_axis));
}

std::string name_in_error(const std::optional<Tensor>& returned) {
  if (!returned) return "something that is no tensor";
  const Trace& trace = tracing();
  const int resource = returned->state().resource;
  const auto number = resource - std::ssize(trace.options.parameters);
  if (!returned->state().is_global() || resource >= max_arguments) return "a temporary tensor";
  if (number < 0) return fmt::format("the input '{}'", trace.options.parameters[resource].name);
  const bool whole = is_all_of(*returned, trace.call.outputs[number].tensor);
  return fmt::format("{}output {}", whole ? "" : "a view of ", number);
}

}  // namespace

Returned::Returned() = default;
Returned::~Returned() = default;

void Returned::add(const Tensor* tensor) {
  parts_.push_back(tensor ? std::optional(*tensor) : std::nullopt);
}

void Returned::check() const {
  const std::vector<std::optional<Tensor>>& returned = parts_;
  Trace& trace = tracing();
  const std::vector<TracedCall::Output>& outputs = trace.call.outputs;
  const auto [wrong, missed] =
      std::ranges::mismatch(returned, outputs, [](const auto& given, const auto& declared) {
        return given && is_all_of(*given, declared.tensor);
      });
  if (wrong == returned.end() && missed == outputs.end()) return;
  const std::string problem =
      missed == outputs.end()
          ? fmt::format("returns {}, which a call cannot give", name_in_error(*wrong))
          : fmt::format("returns {} in the place of output {}",
                        wrong == returned.end() ? "nothing" : name_in_error(*wrong),
                        missed - outputs.begin());
  ir::fail(missed == outputs.end() ? trace.program.getLoc() : missed->declared_at,
           fmt::format("{} {}\n  a call gives the outputs, whole, in the order of their `output` "
                       "declarations; return just those, or make the function void",
                       trace.options.name, problem));
}

}  // namespace kiln::detail
