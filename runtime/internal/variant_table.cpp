#include "runtime/internal/variant_table.h"

#include <algorithm>
#include <exception>

#include "runtime/internal/knobs.h"
#include "runtime/internal/parallel.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

std::string describe_constant(const Parameter& parameter, const Argument& value) {
  if (value.kind == Argument::Kind::none) return "left out";
  if (parameter.kind == Parameter::Kind::flag) return value.integer != 0 ? "true" : "false";
  if (parameter.kind == Parameter::Kind::dtype) return concat(static_cast<DType>(value.integer));
  if (value.kind != Argument::Kind::real) return concat(value.integer);
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.9g", value.real);
  return text.data();
}

/// Completes "needs 'x' ...", for an argument that `type` does not accept.
std::string unmet_assumption(const BoundCall& call, int index, const ArgumentType& type) {
  const Argument& argument = call.arguments()[index];
  if (type.kind == Argument::Kind::none) return "to be left out";
  if (argument.kind == Argument::Kind::none) return "to be given";
  if (type.kind != Argument::Kind::tensor) {
    const Parameter& parameter = call.interface().parameters[index];
    return concat("to be ", describe_constant(parameter, type.constant), ", not ",
                  describe_constant(parameter, argument));
  }
  const TensorView& tensor = argument.tensor;
  if (tensor.dtype != type.dtype || tensor.rank != type.rank) {
    return concat("to be ", type.dtype, " of rank ", type.rank, ", not ", describe(tensor));
  }
  const int axis = type.layout.unit_axis;
  const auto breaks = [&](const TensorClass& part) {
    return !satisfies(tensor, call.geometry(index), part);
  };
  if (breaks({.aligned_base = type.layout.aligned_base})) return "to be aligned to 16 bytes";
  if (breaks({.small = type.layout.small})) return "to have 32-bit sizes and offsets";
  if (breaks({.unit_axis = axis})) return concat("to have stride 1 on axis ", axis);
  if (breaks({.unit_axis = axis, .aligned_extent = type.layout.aligned_extent})) {
    return concat("to be a multiple of 16 bytes long on axis ", axis, ", but it is ",
                  describe(tensor));
  }
  return "to have strides that are multiples of 16 bytes, and not negative";
}

/// A line for each range of sizes that keeps a bundle's variant from the call. Those are the only
/// requirements that are guards too.
std::string missed_ranges(const GrowingList<Executable>& executables, std::string_view target,
                          const BoundCall& call) {
  std::string lines;
  const auto values = std::make_unique<Values>();
  executables.find([&](const Executable& executable) {
    if (executable.variant()->target != target || executable.first_mismatch(call) >= 0)
      return false;
    executable.serves(call, *values);
    const Plan& plan = executable.plan();
    for (const auto& [condition, message] : plan.requirements)
      if (std::ranges::count(plan.guards, condition) > 0 && (*values)[condition] == 0 &&
          lines.find(message + "\n") == std::string::npos)
        lines += message + "\n";
    return false;
  });
  return lines;
}

class ExportSource : public VariantSource {
 public:
  ExportSource(std::shared_ptr<const VariantSource> source,
               std::optional<std::vector<int64_t>> fixed_lengths)
      : source_(std::move(source)), fixed_lengths_(std::move(fixed_lengths)) {}

  std::shared_ptr<const Variant> compile(const Request& request) const override {
    return source_->compile(amended(request));
  }
  std::string ir(const Request& request) const override { return source_->ir(amended(request)); }
  std::vector<std::shared_ptr<const Variant>> compile_all(const Request& request) const override {
    return source_->compile_all(amended(request));
  }

 private:
  Request amended(Request request) const {
    request.portable = true;
    if (fixed_lengths_) request.fixed_lengths = &*fixed_lengths_;
    return request;
  }

  std::shared_ptr<const VariantSource> source_;
  std::optional<std::vector<int64_t>> fixed_lengths_;
};

}  // namespace

Request Place::request_for(const BoundCall& call) const {
  const int sms = device ? device->card().value_or(Card()).sms : 0;
  return {target, call.arguments(), checked, timed, max_cluster, sms};
}

VariantTable::VariantTable(Interface interface, std::shared_ptr<const VariantSource> source,
                           std::span<const std::shared_ptr<const Variant>> variants)
    : interface_(std::move(interface)), source_(std::move(source)) {
  if (interface_.parameters.size() > max_arguments) {
    refuse(interface_.name, " has more than ", max_arguments, " parameters");
  }
  for (const auto& variant : variants) {
    executables_.append(interface_, variant, Executable::Matching::sufficient, true);
  }
}

std::vector<std::shared_ptr<const Variant>> VariantTable::variants() const {
  std::vector<std::shared_ptr<const Variant>> found;
  executables_.find([&](const Executable& executable) {
    found.push_back(executable.variant());
    return false;
  });
  return found;
}

const Executable* VariantTable::find(const Place& place, const BoundCall& call,
                                     Values& values) const {
  return executables_.find([&](const Executable& executable) {
    return executable.variant()->target == place.target && !executable.retired() &&
           (executable.checked() || !place.checked) && executable.serves(call, values) &&
           executable.suits(place.launches_on);
  });
}

const Executable& VariantTable::select(const Place& place, const BoundCall& call, Values& values) {
  const Executable* executable = find(place, call, values);
  if (executable == nullptr) {
    if (source_ == nullptr) explain_miss(place, call);
    executable = &compile(place, call, values);
  }
  executable->check(call, values);
  return *executable;
}

const Executable& VariantTable::compile(const Place& place, const BoundCall& call, Values& values) {
  // Calls with like inputs take turns, since one's variant is likely to serve the next. Others
  // compile in parallel.
  const std::string_view target = place.target;
  const Compilation mine{target, call.keys().first(call.parameter_count()),
                         std::this_thread::get_id()};
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] {
    return std::none_of(running_.begin(), running_.end(), [&](const Compilation& other) {
      if (other.target != target || !std::ranges::equal(other.keys, mine.keys)) return false;
      if (other.thread == mine.thread) refuse(interface_.name, " calls itself while it is traced");
      return true;
    });
  });
  if (const Executable* found = find(place, call, values)) return *found;
  const auto entry = running_.insert(running_.end(), mine);
  lock.unlock();

  Fitted compiled;
  std::exception_ptr failure;
  try {
    compiled = make_variant(place, call);
  } catch (...) {
    failure = std::current_exception();
  }

  lock.lock();
  running_.erase(entry);
  finished_.notify_all();
  if (failure) std::rethrow_exception(failure);
  return keep(std::move(compiled), place, call, values);
}

void VariantTable::add_variant(const Place& place, const BoundCall& call) {
  Fitted compiled = make_variant(place, call, /*checks_call=*/false);
  const std::lock_guard lock(mutex_);
  keep(std::move(compiled), place, call, *std::make_unique<Values>());
}

const Executable& VariantTable::keep(Fitted compiled, const Place& place, const BoundCall& call,
                                     Values& values) {
  const Executable& made = executables_.append(
      interface_, std::move(compiled.variant), Executable::Matching::exact, place.checked,
      compiled.narrowed ? place.launches_on->serial() : 0, std::move(compiled.loaded));
  if (made.variant()->target != place.target || !made.serves(call, values)) {
    const int index = made.first_mismatch(call);
    fail("internal error: ", interface_.name, " was compiled for a call that it does not serve (",
         index < 0 ? "a guard, or an output's layout" : interface_.label(index), ")");
  }
  return made;
}

std::vector<Winner> VariantTable::winners(const Place& place, const BoundCall& call) const {
  // A winner serves some batch sizes only, and may sum in its own order.
  if (fixed_ || is_all_batch_invariant()) return {};
  std::vector<Winner> all = read_winners(interface_);
  if (all.empty()) return all;
  return winners_for(std::move(all), place.target, place.device ? place.device->name() : "", call);
}

Fitted VariantTable::compile_winner(const Winner& winner, const Request& request,
                                    Device* device) const try {
  const Knobs knobs(winner.configuration, Knobs::Misfit::ignore);
  Fitted fitted = compile_to_fit(*source_, request, device);
  Variant variant = *fitted.variant;
  guard_requirements(variant.plan);
  fitted.variant = confine(variant, winner.arguments);
  return fitted;
} catch (const Error&) {
  return {};
}

Fitted VariantTable::make_variant(const Place& place, const BoundCall& call,
                                  bool checks_call) const {
  Request request = place.request_for(call);
  request.checks_call = checks_call;
  const std::vector<Winner> stored = winners(place, call);
  for (const Winner& winner : stored) {
    if (!same_class_of_sizes(winner.arguments, call.arguments())) continue;
    Fitted tuned = compile_winner(winner, request, place.launches_on);
    const auto values = std::make_unique<Values>();
    if (tuned.variant &&
        Executable(interface_, tuned.variant, Executable::Matching::exact, place.checked)
            .serves(call, *values)) {
      return tuned;
    }
  }
  const Knobs knobs(fixed_.value_or(Configuration()), Knobs::Misfit::refuse);
  Fitted untuned = compile_to_fit(*source_, request, place.launches_on);
  knobs.check_all_used(interface_.name);
  // Unconfined, it would go on to serve the sizes that have a winner.
  if (!stored.empty())
    untuned.variant = confine(*untuned.variant, call.arguments().first(call.parameter_count()));
  return untuned;
}

std::vector<std::shared_ptr<const Variant>> VariantTable::compile_all(std::string_view target,
                                                                      const BoundCall& call) const {
  const std::vector<Winner> stored = winners(target, call);
  std::vector<std::shared_ptr<const Variant>> all(stored.size());
  in_parallel(stored.size(), [&](size_t i) {
    all[i] = compile_winner(stored[i], {target, stored[i].arguments}, nullptr).variant;
  });
  std::erase(all, nullptr);
  const Knobs knobs(fixed_.value_or(Configuration()), Knobs::Misfit::refuse);
  const auto untuned = source_->compile_all({target, call.arguments()});
  all.insert(all.end(), untuned.begin(), untuned.end());
  return all;
}

std::vector<std::shared_ptr<const Variant>> VariantTable::compile_narrower(std::string_view target,
                                                                           const BoundCall& call,
                                                                           int widest,
                                                                           bool all_sizes) const {
  std::vector<std::shared_ptr<const Variant>> all;
  const Knobs knobs(fixed_.value_or(Configuration()), Knobs::Misfit::refuse);
  for (Request request{target, call.arguments()}; source_ && widest > narrowest_cluster_limit;) {
    // Each limit would add a third to a bundle for all sizes, so that takes only the last.
    widest = request.max_cluster =
        all_sizes ? narrowest_cluster_limit : cluster_limit_below(widest);
    try {
      const auto more =
          all_sizes ? source_->compile_all(request) : std::vector{source_->compile(request)};
      all.insert(all.end(), more.begin(), more.end());
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::bad_input) throw;
      break;  // The author has fixed the cluster's size.
    }
  }
  return all;
}

std::string VariantTable::ir(const Place& place, const BoundCall& call) const {
  Configuration configuration = fixed_.value_or(Configuration());
  for (const Winner& winner : winners(place, call)) {
    if (same_class_of_sizes(winner.arguments, call.arguments()))
      configuration = winner.configuration;
  }
  const Knobs knobs(configuration, fixed_ ? Knobs::Misfit::refuse : Knobs::Misfit::ignore);
  return source_->ir(place.request_for(call));
}

std::shared_ptr<VariantTable> VariantTable::with(const Configuration& configuration) const {
  std::shared_ptr<VariantTable> table(new VariantTable(interface_, source_, {}));
  table->fixed_ = configuration;
  return table;
}

std::shared_ptr<VariantTable> VariantTable::for_export(
    std::optional<std::vector<int64_t>> fixed_lengths) const {
  if (source_ == nullptr) return std::make_shared<VariantTable>(interface_, nullptr, variants());
  // Winners were found for aligned tensors, so others get the untuned code.
  const std::shared_ptr<VariantTable> table = fixed_lengths ? untuned() : with({});
  if (!fixed_lengths) table->fixed_ = fixed_;
  table->source_ = std::make_shared<ExportSource>(source_, std::move(fixed_lengths));
  return table;
}

void VariantTable::retire_variants() {
  executables_.find([](const Executable& executable) {
    executable.retire();
    return false;
  });
  edition_ = new_edition();
}

uint64_t VariantTable::new_edition() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

void VariantTable::explain_miss(const Place& place, const BoundCall& call) const {
  const std::string_view target = place.target;
  if (const Executable* wide = find(target, call, *std::make_unique<Values>())) {
    refuse(interface_.name, ": its bundle needs clusters of ", widest_cluster(wide->plan()),
           " for these sizes, which ", place.device->name(), " does not take\n  ",
           call.describe_inputs());
  }
  const Executable* nearest = nullptr;
  int furthest = -1;
  std::string targets;
  executables_.find([&](const Executable& executable) {
    const std::string& its_target = executable.variant()->target;
    if (targets.find(its_target) == std::string::npos) targets += " " + its_target;
    if (its_target != target) return false;
    const int mismatch = executable.first_mismatch(call);
    const int reached = mismatch < 0 ? max_arguments : mismatch;
    if (reached > furthest) nearest = &executable, furthest = reached;
    return false;
  });
  if (nearest == nullptr) {
    refuse(interface_.name, " was not built for ", target, "; its bundle has", targets,
           "\n  export it again with --target ", target);
  }
  if (furthest == max_arguments) {
    if (const std::string ranges = missed_ranges(executables_, target, call); !ranges.empty())
      refuse(ranges, "  ", call.describe_inputs());
    refuse(interface_.name, ": no variant in its bundle was built for these sizes\n  ",
           call.describe_inputs());
  }
  refuse(interface_.name, ": the nearest variant in its bundle needs ", interface_.label(furthest),
         " ", unmet_assumption(call, furthest, nearest->plan().signature[furthest]));
}

}  // namespace kiln::detail
