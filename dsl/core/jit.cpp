#include "dsl/core/jit.h"

#include <array>
#include <atomic>

#include "compiler/compile.h"
#include "compiler/schedule/configuration.h"
#include "dsl/batch_invariance.h"
#include "dsl/core/module.h"
#include "dsl/trace/operands.h"
#include "dsl/trace/tile_layouts.h"
#include "llvm/ADT/ScopeExit.h"
#include "runtime/internal/disk_cache.h"
#include "runtime/internal/knobs.h"
#include "runtime/internal/parallel.h"
#include "runtime/internal/progress.h"
#include "runtime/internal/shared_library.h"
#include "runtime/internal/text.h"

namespace kiln::detail {

namespace {

constexpr size_t max_variants = 4096, traces_in_memory = 64;

/// Making a context takes longer than tracing a kernel, so two are kept: for the next trace, and
/// for its check. Each is dropped now and then, since it never frees its types and attributes.
class BorrowedContext {
 public:
  BorrowedContext() {
    for (auto& spare : spares())
      if (!owned_) owned_.reset(spare.exchange(nullptr));
    if (!owned_) owned_ = std::make_unique<Counted>();
  }
  BorrowedContext(BorrowedContext&&) = default;
  ~BorrowedContext() {
    constexpr int most_uses = 64;
    if (!owned_ || ++owned_->uses == most_uses) return;
    for (auto& spare : spares())
      if (owned_) owned_.reset(spare.exchange(owned_.release()));
  }

  mlir::MLIRContext& operator*() const { return *owned_->context; }

 private:
  struct Counted {
    std::unique_ptr<mlir::MLIRContext> context = ir::make_context();
    int uses = 0;
  };

  static std::array<std::atomic<Counted*>, 2>& spares() {
    static std::array<std::atomic<Counted*>, 2> kept{};
    return kept;
  }

  std::unique_ptr<Counted> owned_;
};

/// A traced program, with the context that owns its types.
struct Traced {
  BorrowedContext context;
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
    // Tracing each loop twice shows a C++ variable that changes in it. A cached kernel has passed.
    if (request.checked) trace(request, true);
    if (std::vector<Configuration>* schedules = Knobs::wanted_schedules())
      *schedules = ir::runners_up_of(*trace(request).module, !batch_invariant());
    return finish(trace(request), request, [&] {
      if (!request.checked) trace(request, true);
    });
  }

  std::string ir(const Request& request) const override {
    return ir::to_text(*trace(request).module);
  }

  std::vector<std::shared_ptr<const Variant>> compile_all(const Request& given) const override {
    Request request = given;
    request.every_size = true;
    std::vector<std::shared_ptr<const Variant>> variants;
    std::vector<std::vector<bool>> paths{{}};
    std::vector<std::string> left_out;
    Progress progress("compiling " + name_, "variants");
    for (size_t next = 0; next < paths.size();) {
      // The author's function runs on this thread alone, and a batch at a time is compiled.
      std::vector<Traced> batch;
      for (; next < paths.size() && batch.size() < traces_in_memory; ++next) {
        Traced traced;
        Knobs::start_again();
        try {
          trace(traced, request, paths[next]);
        } catch (const Error& error) {
          // A kernel may refuse other sizes than the example's, and then so does its bundle.
          if (next == 0 || error.kind() != Error::Kind::bad_input) throw;
          left_out.push_back(error.what());
        }
        if (Traced again; traced.module) trace(again, request, paths[next], true);
        for (size_t fork = paths[next].size(); fork < traced.choices.size(); ++fork) {
          paths.emplace_back(traced.choices.begin(),
                             traced.choices.begin() + static_cast<ptrdiff_t>(fork));
          paths.back().push_back(!traced.choices[fork]);
        }
        if (paths.size() > max_variants)
          refuse(name_, " has more than ", max_variants, " ways through its `choose`s");
        if (traced.module) batch.push_back(std::move(traced));
      }
      const size_t first = variants.size();
      variants.resize(first + batch.size());
      in_parallel(batch.size(), [&](size_t i) {
        variants[first + i] = finish(std::move(batch[i]), request, [] {});
        progress.step(paths.size() - left_out.size());
      });
    }
    if (left_out.empty() || request.max_cluster > 0 || request.fixed_lengths) return variants;
    auto warned = std::make_shared<Variant>(*variants[0]);
    warned->warnings.push_back(
        concat(name_, " refuses ", left_out.size(), " of its ", paths.size(),
               " branches: ", left_out[0].substr(0, left_out[0].find('\n'))));
    variants[0] = warned;
    return variants;
  }

 private:
  /// If it throws, `traced` still has the choices up to there.
  void trace(Traced& traced, const Request& request, const std::vector<bool>& forced,
             bool loops_twice = false) const {
    TileLayouts layouts;
    run_body(traced, request, forced, loops_twice, layouts);
    if (!layouts.is_asked()) return;
    if (loops_twice) run_body(traced, request, forced, false, layouts);
    layouts.find(*traced.module);
    run_body(traced, request, forced, loops_twice, layouts);
  }

  void run_body(Traced& traced, const Request& request, const std::vector<bool>& forced,
                bool loops_twice, TileLayouts& layouts) const {
    traced.module = nullptr;
    Target target = target_named(request.target);
    if (request.sms > 0) target.sms = request.sms;
    if (request.max_cluster > 0)
      target.max_cluster = std::min(target.max_cluster, request.max_cluster);
    for (const DType index_type : {i32, i64}) {
      try {
        Trace trace(*traced.context,
                    {name_, where_, &target, parameters_, request.arguments, index_type,
                     loops_twice, forced, request.portable, request.fixed_lengths,
                     request.checks_call, request.every_size, &layouts});
        const llvm::scope_exit keep_choices(
            [&] { traced.choices = std::move(trace.call.choices); });
        try {
          body_();
        } catch (const LayoutError& error) {
          refuse_at(error.where, error.what());
        }
        unite_resources(trace.program, trace.call.signature);
        if (request.timed)
          trace.program->setAttr(ir::timers_attribute, trace.builder.getI64IntegerAttr(0));
        if (!environment("KILN_CHECK_FACTS").empty())
          trace.program->setAttr(ir::check_facts_attribute, trace.builder.getUnitAttr());
        traced.module = trace.finish();
        ir::settle_schedules(*traced.module);
        traced.signature = std::move(trace.call.signature);
        return;
      } catch (const NeedsWideIndices&) {
        continue;
      }
    }
  }

  Traced trace(const Request& request, bool loops_twice = false) const {
    Traced traced;
    trace(traced, request, {}, loops_twice);
    return traced;
  }

  std::shared_ptr<const Variant> finish(Traced traced, const Request& request,
                                        llvm::function_ref<void()> before_compiling) const {
    const auto run_compiler = [&] {
      before_compiling();
      return ir::compile(*traced.module, request.checked);
    };
    // The assembler and libdevice are inside this library, and the trace names its target.
    static const std::string compiler =
        identity_of_library(reinterpret_cast<const void*>(&make_kernel));
    DiskCache& cache = DiskCache::of_process();
    const bool passes_must_run = cache.path().empty() || !environment("KILN_DUMP").empty();
    auto variant = std::make_shared<Variant>(
        passes_must_run
            ? run_compiler()
            : *cache.variant(concat("kernel\n", compiler, "\n", ir::to_text(*traced.module)),
                             label_for(request), run_compiler));
    variant->plan.signature = std::move(traced.signature);
    return variant;
  }

  std::string label_for(const Request& request) const {
    std::string label = name_;
    for (const Argument& argument : request.arguments.first(parameters_.size()))
      if (argument.kind == Argument::Kind::tensor) label += " " + describe(argument.tensor);
    return concat(label, " for ", request.target);
  }

  std::string name_;
  std::vector<Parameter> parameters_;
  std::function<void()> body_;
  Location where_;
};

/// Empty if there is none; else it completes a sentence that begins with the kernel's name.
std::string problem_with(const std::vector<ParameterName>& names,
                         const std::vector<Parameter>& parameters) {
  if (parameters.size() > max_arguments)
    return concat(" has more than ", max_arguments, " parameters");
  if (!names.empty() && names.size() != parameters.size())
    return concat(" has ", parameters.size(), " parameters that a call passes, and ", names.size(),
                  " names");
  for (const ParameterName& named : names) {
    if (std::ranges::count(names, named.name, &ParameterName::name) > 1)
      return concat(" has two parameters named '", named.name, "'");
  }
  return {};
}

}  // namespace

std::optional<Tensor> tensor_parameter(int index) { return tracing().call.tensor(index); }
Value scalar_parameter(int index, const Argument& otherwise) {
  return tracing().call.scalar(index, otherwise);
}
const Argument& constant_parameter(int index) { return tracing().call.constant(index); }

void require_within(int index, int64_t low, int64_t high) {
  const int64_t value = constant_parameter(index).integer;
  if (value >= low && value <= high) return;
  const TraceOptions& options = tracing().options;
  throw Error(concat(options.name, ": ", options.parameters[index].name, " is ", value,
                     ", but its type holds ", low, " to ", high));
}

Kernel make_kernel(std::string name, std::vector<Parameter> parameters,
                   const std::vector<ParameterName>& names, std::function<void()> body,
                   Location where) {
  if (!names.empty()) where = names[0].where;
  if (const std::string problem = problem_with(names, parameters); !problem.empty()) {
    refuse_definition(concat(where.file_name(), ":", where.line(), ": ", name, problem));
    return {std::move(name), {}, std::span<const std::shared_ptr<const Variant>>()};
  }
  for (auto [index, parameter] : llvm::enumerate(parameters)) {
    parameter.name = names.empty() ? fmt::format("arg{}", index) : names[index].name;
    if (names.empty() || !names[index].default_value) continue;
    parameter.has_default = true;
    parameter.default_value = *names[index].default_value;
  }
  auto source = std::make_shared<const TracingSource>(name, parameters, std::move(body), where);
  return {std::move(name), std::move(parameters), std::move(source)};
}

Binding::Binding(std::function<void()> traces) : body(std::move(traces)) {}
Binding::Binding(Binding&& other) noexcept = default;
Binding::~Binding() = default;

void Binding::add(const Parameter& parameter) { parameters.push_back(parameter); }

Kernel Binding::kernel(std::string_view name, ParameterNames names) const {
  return make_kernel(std::string(name), parameters, {names.first, names.first + names.count}, body);
}

}  // namespace kiln::detail

kiln::ParameterName::ParameterName(const char* text, Location at) : name(text), where(at) {}
kiln::ParameterName::ParameterName(const char* text, Argument value, Location at)
    : name(text), default_value(value), where(at) {}
