#include "tools/kiln/environment.h"

#include <algorithm>
#include <sstream>

#include "runtime/bundle.h"
#include "runtime/error.h"
#include "runtime/internal/text.h"
#include "runtime/sim/simulator.h"

#ifdef KILN_HAS_LIBRARY
#include "dsl/core/module.h"
#include "kernels/library.h"
#endif

namespace kiln::cli {
namespace {

std::optional<std::string> one_of(std::optional<std::string> value, const std::string& option,
                                  std::initializer_list<std::string> choices) {
  if (!value || std::ranges::count(choices, *value) > 0) return value;
  std::string list;
  for (const std::string& choice : choices) list += (list.empty() ? "" : ", ") + choice;
  throw Error(option + " takes one of " + list + ", not '" + *value + "'");
}

std::optional<std::string> named_device(const CommandLine& line) {
  return one_of(line.value("--device"), "--device", {"gpu", "sim"});
}

std::optional<std::string> checked_target(const std::optional<std::string>& name) {
  return one_of(name, "--target",
                {"sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a"});
}

std::optional<std::string> named_target(const CommandLine& line) {
  return checked_target(line.value("--target"));
}

constexpr std::string_view library_prefix = "library.";

std::span<const Kernel> library_kernels() {
#ifdef KILN_HAS_LIBRARY
  return library();
#else
  return {};
#endif
}

const Kernel* named(std::span<const Kernel> kernels, const std::string& name) {
  const auto kernel = std::ranges::find(kernels, name, &Kernel::name);
  return kernel == kernels.end() ? nullptr : &*kernel;
}

Module load(const std::string& path) {
#ifdef KILN_HAS_LIBRARY
  return load_module(path);
#else
  return read_bundle(path);
#endif
}

}  // namespace

std::vector<Option> with_common_options(std::vector<Option> own) {
  own.insert(own.end(),
             {{"--device"}, {"--target"}, {"--sms"}, {"--max-cluster"}, {"--dtype"}, {"--load"}});
  return own;
}

Catalog::Catalog(const CommandLine& line) : files_(line.values("--load")) {
  if (files_.empty()) kernels_.assign(library_kernels().begin(), library_kernels().end());
  for (const std::string& path : files_) {
    const Module module = load(path);
    for (const Kernel& kernel : module.kernels())
      if (!named(kernels_, kernel.name())) kernels_.push_back(kernel);
  }
}

const Kernel& Catalog::find(const std::string& name) const {
  if (const Kernel* own = named(kernels_, name)) return *own;
  const Kernel* in_library = named(library_kernels(), unqualified(name));
  if (in_library && name.starts_with(library_prefix)) return *in_library;
  const std::string unknown = "unknown kernel '" + name + "'; ";
  if (files_.empty())
    throw Error(unknown + (kernels_.empty() ? "this build has no compiler, and so no library"
                                            : "`kiln list` shows them"));
  std::string names;
  for (const Kernel& kernel : kernels_) names += (names.empty() ? "" : ", ") + kernel.name();
  throw Error(detail::concat(
      unknown, files_.size() == 1 ? files_[0] + " has " : "the files have ", names,
      in_library ? detail::concat("\n  for the library's, write ", library_prefix, name) : ""));
}

std::string unqualified(const std::string& name) {
  return name.substr(name.starts_with(library_prefix) ? library_prefix.size() : 0);
}

Kernel configured(const Kernel& kernel, const CommandLine& line) {
  if (!line.has("--config")) return kernel;
  Configuration configuration;
  for (std::string list : line.values("--config")) {
    std::ranges::replace(list, ' ', ',');
    for (const std::string& word : detail::split(list, ',')) {
      const size_t equals = word.find('=');
      const std::optional<int64_t> value = parse_integer(word.substr(equals + 1));
      if (!is_setting(word) || !value) throw Error("--config takes NAME=N, not '" + word + "'");
      configuration.push_back({word.substr(0, equals), *value});
    }
  }
  return kernel.with(configuration);
}

std::shared_ptr<Device> open_device(const CommandLine& line, SimulatorOptions options) {
  const std::optional<std::string> device = named_device(line), target = named_target(line);
  options.sms = static_cast<int>(line.integer("--sms", options.sms, 1, 1024));
  options.max_cluster = static_cast<int>(line.integer("--max-cluster", options.max_cluster, 2, 16));
  if (device == "gpu" || (!device && has_gpu() && (!target || gpu().target() == *target))) {
    if (target && gpu().target() != *target)
      throw Error(gpu().name() + " runs " + std::string(gpu().target()) + ", not " + *target);
    return {&gpu(), [](Device*) {}};
  }
  options.target = target.value_or(options.target);
  return make_simulator(options);
}

std::string chosen_target(const CommandLine& line) {
  const std::optional<std::string> device = named_device(line), target = named_target(line);
  if (target) return *target;
  if (device == "gpu" || (!device && has_gpu())) return std::string(gpu().target());
  return SimulatorOptions().target;
}

std::vector<std::string> chosen_targets(const CommandLine& line) {
  if (!line.has("--target")) return {chosen_target(line)};
  std::vector<std::string> targets;
  for (const std::string& list : line.values("--target")) {
    std::istringstream names(list + ",");
    for (std::string name; std::getline(names, name, ',');)
      targets.push_back(*checked_target(name));
  }
  return targets;
}

std::optional<DType> chosen_dtype(const CommandLine& line) {
  const auto name = one_of(line.value("--dtype"), "--dtype",
                           {"f16", "bf16", "f32", "f64", "tf32", "e4m3", "e5m2"});
  return name ? dtype_named(*name) : std::nullopt;
}

}  // namespace kiln::cli
