#include "measuring.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "runtime/profile.h"
#include "runtime/timeline.h"
#include "runtime/tune.h"

namespace kiln::python {
namespace {

nb::tuple fields_of(const Trial& trial) {
  static constexpr std::array outcomes = {"right", "skipped", "wrong"};
  nb::dict configuration;
  for (const auto& [name, value] : trial.configuration) configuration[name.c_str()] = value;
  return nb::make_tuple(configuration, outcomes[static_cast<int>(trial.outcome)],
                        to_python(trial.reason), trial.seconds);
}

nb::tuple tune_call(const Kernel& kernel, const std::vector<Kernel>& references,
                    const nb::callable& progress, const nb::args& positional,
                    const nb::kwargs& named) {
  const auto report = [&](const Trial& trial, size_t done, size_t total) {
    const nb::gil_scoped_acquire locked;
    progress(fields_of(trial), done, total);
  };
  TuneOptions options{.progress = report};
  if (!references.empty()) options.reference = references[0];
  const Tuning tuning = query(kernel, positional, named, [&](Device& device, const Call& call) {
    return tune(kernel, device, call, options);
  });
  nb::list trials;
  for (const Trial& trial : tuning.trials) trials.append(fields_of(trial));
  return nb::make_tuple(trials, tuning.winner);
}

nb::tuple profile_call(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named) {
  const Profile found = query(kernel, positional, named, [&](Device& device, const Call& call) {
    return profile(kernel, device, call);
  });
  nb::list launches;
  for (const LaunchProfile& l : found.launches) {
    launches.append(nb::make_tuple(to_python(l.entry), l.blocks, l.threads, l.registers,
                                   l.spilled_bytes, l.shared_bytes, l.occupancy,
                                   to_python(l.limited_by)));
  }
  const auto attained = found.roofline ? std::optional(found.roofline->attained) : std::nullopt;
  return nb::make_tuple(launches, found.seconds, found.work.flops, found.work.bytes, attained,
                        to_python(describe(found)));
}

nb::tuple timeline_of(const Kernel& kernel, const nb::args& positional, const nb::kwargs& named) {
  const Timeline found = query(kernel, positional, named, [&](Device& device, const Call& call) {
    return timeline(kernel, device, call);
  });
  return nb::make_tuple(to_python(describe(found)), to_python(to_perfetto(found)),
                        to_python(to_svg(found)));
}

}  // namespace

void bind_measuring(nb::module_& module) {
  module.def("timeline", timeline_of);
  module.def("tune", tune_call);
  module.def("profile", profile_call);
}

}  // namespace kiln::python
