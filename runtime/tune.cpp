#include "runtime/tune.h"

#include <algorithm>
#include <utility>

#include "runtime/internal/clusters.h"
#include "runtime/internal/knobs.h"
#include "runtime/internal/parallel.h"
#include "runtime/internal/rehearsal.h"
#include "runtime/internal/text.h"
#include "runtime/internal/variant_table.h"

namespace kiln {
namespace {

using detail::concat;
using detail::Knobs;
using detail::refuse;
using Outcome = Trial::Outcome;

constexpr size_t most_configurations = 1024, finalists = 5;
/// Past so many configurations, each keeps the schedule that the compiler ranks first.
constexpr size_t most_with_schedules = 128;
/// Timing is no more exact than this, so a smaller gain leaves the untuned configuration in place.
constexpr double least_gain = 1.005;
/// A few spilled registers may still pay for themselves.
constexpr int tolerated_bytes = 64;

struct Candidate {
  Trial trial;
  std::vector<Knobs::Knob> asked;
  std::vector<Configuration> schedules;  ///< The others that the compiler ranks highly.
  std::optional<Kernel> kernel;
  int spilled_bytes = 0;
};

void rule_out(Trial& trial, Outcome outcome, std::string_view reason) {
  trial.outcome = outcome;
  trial.reason = reason.substr(0, reason.find('\n'));
}

/// Tunables past those of `first` get their untuned values.
Candidate compile(const Kernel& kernel, Device& device, const Call& call,
                  const Configuration& first) {
  const detail::VariantTable& table = kernel.table();
  const detail::BoundCall bound(table.interface(), call);
  Candidate candidate;
  Knobs knobs(first, Knobs::Misfit::refuse);
  knobs.collect_schedules(candidate.schedules);
  try {
    const detail::Request request = detail::Place(device).request_for(bound);
    const std::array variants{compile_to_fit(*table.source(), request, &device).variant};
    for (const detail::Resources& used : variants[0]->resources) {
      candidate.spilled_bytes = std::max(candidate.spilled_bytes, used.spilled_bytes);
    }
    const Kernel made(kernel.name(), table.interface().parameters, variants);
    made.outputs(device, call);  // Holds the call to its requirements.
    candidate.kernel = made;
  } catch (const Error& error) {
    rule_out(candidate.trial, Outcome::skipped, error.what());
  }
  candidate.asked = knobs.asked();
  for (const Knobs::Knob& knob : knobs.asked()) candidate.trial.configuration.push_back(knob.taken);
  return candidate;
}

/// Which tunables a trace meets may depend on earlier ones, so each trace reveals more of the
/// space: the other candidates of every tunable that it met past the given ones.
std::vector<Candidate> compile_all(const Kernel& kernel, Device& device, const Call& call) {
  std::vector<Candidate> all;
  for (std::vector<Configuration> wave(1); !wave.empty();) {
    const size_t start = all.size();
    all.resize(start + wave.size());
    detail::in_parallel(wave.size(),
                        [&](size_t i) { all[start + i] = compile(kernel, device, call, wave[i]); });
    std::vector<Configuration> next;
    size_t estimate = 1;
    for (size_t i = 0; i < wave.size(); ++i) {
      const Candidate& made = all[start + i];
      for (size_t depth = wave[i].size(); depth < made.asked.size(); ++depth) {
        const Knobs::Knob& knob = made.asked[depth];
        if (start == 0) estimate = std::min(estimate * knob.candidates.size(), size_t{1} << 30);
        for (auto value = knob.candidates.begin(); value != knob.candidates.end(); ++value) {
          const bool repeated = std::find(knob.candidates.begin(), value, *value) != value;
          if (repeated || *value == knob.taken.value) continue;
          Configuration& other = next.emplace_back(made.trial.configuration);
          other.resize(depth + 1);
          other.back().value = *value;
        }
      }
    }
    if (std::max(estimate, all.size() + next.size()) > most_configurations) {
      refuse(kernel.name(), " has more than ", most_configurations, " configurations");
    }
    for (const Candidate& made : std::span(all).subspan(start)) {
      // The first schedule is the one that spills least, and the others are slow to assemble.
      if (!made.kernel || made.spilled_bytes > all[0].spilled_bytes + tolerated_bytes) continue;
      for (const Configuration& schedule : made.schedules) {
        if (all.size() + next.size() >= most_with_schedules) break;
        Configuration& other = next.emplace_back(made.trial.configuration);
        other.insert(other.end(), schedule.begin(), schedule.end());
      }
    }
    wave = std::move(next);
  }
  return all;
}

void prune_spills(std::vector<Candidate>& candidates) {
  int fewest = INT32_MAX;
  for (const Candidate& candidate : candidates) {
    if (candidate.kernel) fewest = std::min(fewest, candidate.spilled_bytes);
  }
  // The untuned one always runs.
  for (Candidate& candidate : std::span(candidates).subspan(1)) {
    if (!candidate.kernel || candidate.spilled_bytes - tolerated_bytes <= fewest) continue;
    rule_out(candidate.trial, Outcome::skipped,
             concat("it spills ", candidate.spilled_bytes, " bytes a thread"));
    candidate.kernel.reset();
  }
}

[[noreturn]] void refuse_all(const Kernel& kernel, const std::vector<Candidate>& candidates) {
  const auto wrong = std::ranges::find(candidates, Outcome::wrong,
                                       [](const Candidate& c) { return c.trial.outcome; });
  const Trial& shown = (wrong == candidates.end() ? candidates[0] : *wrong).trial;
  if (candidates.size() == 1 && wrong == candidates.end()) refuse(shown.reason);
  throw Error(concat(kernel.name(), ": none of its ", candidates.size(), " configurations ",
                     wrong == candidates.end() ? "fits" : "is right", "\n  ",
                     describe(shown.configuration), ": ", shown.reason),
              wrong == candidates.end() ? Error::Kind::bad_input : Error::Kind::failure);
}

/// The fastest few, and the untuned one, run again for longer.
size_t race_finalists(std::vector<Candidate>& candidates, detail::Rehearsal& rehearsal,
                      double seconds) {
  std::vector<size_t> field;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].trial.seconds) field.push_back(i);
  }
  const auto score = [&](size_t i) {
    return *candidates[i].trial.seconds / (i == 0 ? least_gain : 1);
  };
  std::ranges::sort(field, {}, [&](size_t i) { return i == 0 ? 0 : score(i); });
  field.resize(std::min(field.size(), 1 + finalists));
  std::vector<const Kernel*> kernels;
  for (const size_t i : field) kernels.push_back(&*candidates[i].kernel);
  const std::vector<double> times = rehearsal.race(kernels, seconds);
  for (size_t i = 0; i < field.size(); ++i) candidates[field[i]].trial.seconds = times[i];
  return std::ranges::min(field, {}, score);
}

}  // namespace

Tuning tune(const Kernel& kernel, Device& device, const Call& call, const TuneOptions& options) {
  if (kernel.table().source() == nullptr) {
    refuse(kernel.name(), " comes from a bundle; tune it before it is exported");
  }
  const detail::BoundCall bound(kernel.table().interface(), call);
  std::vector<Candidate> candidates = compile_all(kernel, device.partition(nullptr), call);
  prune_spills(candidates);
  const auto first = std::ranges::find_if(candidates, [](auto& c) { return c.kernel.has_value(); });
  if (first == candidates.end()) refuse_all(kernel, candidates);

  detail::Rehearsal rehearsal(*first->kernel, device, call);
  std::optional<detail::Rehearsal::Results> expected;
  if (options.reference) expected = rehearsal.run(*options.reference);
  const std::optional<detail::Card> card = device.card();
  size_t done = 0, right = 0;
  for (Candidate& candidate : candidates) {
    Trial& trial = candidate.trial;
    try {
      if (candidate.kernel) {
        const auto results = rehearsal.run(*candidate.kernel);
        if (!expected) expected = results;
        const std::string difference = rehearsal.difference(results, *expected);
        if (!difference.empty()) rule_out(trial, Outcome::wrong, difference);
      }
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::failure) {
        detail::fail(kernel.name(), " with ", describe(trial.configuration), ": ", error.what());
      }
      const bool is_finding = error.kind() == Error::Kind::finding;
      if (is_finding && !expected) throw;
      rule_out(trial, is_finding ? Outcome::wrong : Outcome::skipped, error.what());
    }
    if (trial.outcome == Outcome::right) {
      ++right;
      if (card) trial.seconds = rehearsal.race(std::array{&std::as_const(*candidate.kernel)}, 0)[0];
    }
    if (options.progress) options.progress(trial, ++done, candidates.size());
  }
  if (right == 0) refuse_all(kernel, candidates);

  Tuning tuning;
  if (card) tuning.winner = race_finalists(candidates, rehearsal, options.seconds);
  for (Candidate& candidate : candidates) tuning.trials.push_back(std::move(candidate.trial));
  if (!card || tuning.trials[*tuning.winner].configuration.empty()) return tuning;

  const Trial& best = tuning.trials[*tuning.winner];
  const auto inputs = bound.arguments().first(bound.parameter_count());
  store_winner(bound.interface(), {std::string(device.target()),
                                   device.name(),
                                   {inputs.begin(), inputs.end()},
                                   best.configuration,
                                   *best.seconds});
  kernel.table().retire_variants();
  tuning.file = detail::tuning_file();
  return tuning;
}

}  // namespace kiln
