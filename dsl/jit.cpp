#include "kiln/dsl/jit.h"

#include "kiln/compiler/compile.h"
#include "kiln/dsl/trace/operands.h"
#include "kiln/runtime/error.h"

namespace kiln::detail {

namespace {

constexpr size_t max_variants = 4096;

/// A traced program, with the context that owns its types.
struct Traced {
  std::unique_ptr<mlir::MLIRContext> context = ir::make_context();
  mlir::OwningOpRef<mlir::ModuleOp> module;
  std::vector<ArgumentType> signature;
  std::vector<bool> choices;
};

class TracingSource : public VariantSource {
 public:
  TracingSource(std::string name, std::vector<Parameter> parameters, std::function<void()> body,
                Location where)
      : name_(std::move(name)),
        parameters_(std::move(parameters)),
        body_(std::move(body)),
        where_(where) {}

  std::shared_ptr<const Variant> compile(const Request& request) const override {
    if (request.checked) trace(request, {}, true);
    return finish(trace(request), request);
  }

  std::string ir(const Request& request) const override {
    return ir::to_text(*trace(request).module);
  }

  std::vector<std::shared_ptr<const Variant>> compile_all(const Request& request) const override {
    std::vector<std::shared_ptr<const Variant>> variants;
    std::vector<std::vector<bool>> paths{{}};
    for (size_t next = 0; next < paths.size(); ++next) {
      if (paths.size() > max_variants)
        throw Error(fmt::format("{} has more than {} variants", name_, max_variants));
      Traced traced = trace(request, paths[next]);
      for (size_t fork = paths[next].size(); fork < traced.choices.size(); ++fork) {
        paths.emplace_back(traced.choices.begin(),
                           traced.choices.begin() + static_cast<ptrdiff_t>(fork));
        paths.back().push_back(!traced.choices[fork]);
      }
      variants.push_back(finish(std::move(traced), request));
    }
    return variants;
  }

 private:
  Traced trace(const Request& request, const std::vector<bool>& forced = {},
               bool loops_twice = false) const {
    Traced traced;
    for (const DType index_type : {i32, i64}) {
      try {
        Trace trace(*traced.context, {name_, where_, &target_named(request.target), parameters_,
                                      request.arguments, index_type, loops_twice, forced});
        body_();
        unite_resources(trace.program, trace.call.signature);
        traced.module = trace.finish();
        traced.signature = std::move(trace.call.signature);
        traced.choices = std::move(trace.call.choices);
        break;
      } catch (const NeedsWideIndices&) {
        continue;
      }
    }
    return traced;
  }

  static std::shared_ptr<const Variant> finish(Traced traced, const Request& request) {
    Variant variant = ir::compile(*traced.module, request.checked);
    variant.plan.signature = std::move(traced.signature);
    return std::make_shared<const Variant>(std::move(variant));
  }

  std::string name_;
  std::vector<Parameter> parameters_;
  std::function<void()> body_;
  Location where_;
};

}  // namespace

std::optional<Tensor> tensor_parameter(int index) { return tracing().call.tensor(index); }
Value scalar_parameter(int index) { return tracing().call.scalar(index); }
const Argument& constant_parameter(int index) { return tracing().call.constant(index); }

Kernel make_kernel(std::string name, std::vector<Parameter> parameters,
                   const std::vector<ParameterName>& names, std::function<void()> body,
                   Location where) {
  if (!names.empty() && names.size() != parameters.size())
    throw Error(fmt::format("{} has {} parameters that a call passes, and {} names", name,
                            parameters.size(), names.size()));
  for (auto [index, parameter] : llvm::enumerate(parameters)) {
    parameter.name = names.empty() ? fmt::format("arg{}", index) : names[index].name;
    if (names.empty() || !names[index].default_value) continue;
    parameter.has_default = true;
    parameter.default_value = *names[index].default_value;
  }
  auto source = std::make_shared<const TracingSource>(name, parameters, std::move(body), where);
  return {std::move(name), std::move(parameters), std::move(source)};
}

}  // namespace kiln::detail
