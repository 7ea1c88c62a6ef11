#include "runtime/internal/knobs.h"

#include <algorithm>
#include <utility>

#include "runtime/internal/files.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

constexpr std::string_view batch_invariance = "batch_invariant";

thread_local Knobs* current = nullptr;

bool is_name(std::string_view text) {
  return !text.empty() &&
         std::ranges::all_of(text, [](unsigned char c) { return std::isalnum(c) || c == '_'; });
}

}  // namespace

Knobs::Knobs(Configuration given, Misfit misfit)
    : given_(std::move(given)), misfit_(misfit), outer_(std::exchange(current, this)) {}

Knobs::~Knobs() { current = outer_; }

int64_t Knobs::ask(std::string_view name, std::span<const int64_t> candidates,
                   std::optional<int64_t> untuned) {
  if (current == nullptr) refuse("tunable works only while a kernel is traced");
  if (!is_name(name)) refuse("a tunable's name takes letters, digits and _, unlike '", name, "'");
  if (candidates.empty()) refuse("the tunable '", name, "' has no candidates");
  for (const Knob& knob : current->asked_) {
    if (knob.taken.name != name) continue;
    if (std::ranges::equal(knob.candidates, candidates)) return knob.taken.value;
    refuse("two tunables with different candidates are named '", name, "'");
  }

  int64_t value = untuned.value_or(candidates[0]);
  const auto given = std::ranges::find(current->given_, name, &Choice::name);
  if (given != current->given_.end() && given->value != value) {
    if (std::ranges::count(candidates, given->value) > 0) {
      value = given->value;
    } else if (current->misfit_ == Misfit::refuse) {
      std::string list;
      for (const int64_t candidate : candidates) list += concat(" ", candidate);
      refuse("the tunable '", name, "' cannot be ", given->value, "; its candidates are", list);
    }
  }
  current->asked_.push_back({{std::string(name), value}, {candidates.begin(), candidates.end()}});
  return value;
}

bool is_all_batch_invariant() {
  const std::string value = environment("KILN_BATCH_INVARIANT");
  if (!value.empty() && value != "0" && value != "1")
    refuse("KILN_BATCH_INVARIANT is 0 or 1, not '", value, "'");
  return value == "1";
}

bool Knobs::ask_batch_invariance() {
  if (current == nullptr) refuse("batch_invariant works only while a kernel is traced");
  current->asked_batch_invariance_ = true;
  const auto given = std::ranges::find(current->given_, batch_invariance, &Choice::name);
  if (given == current->given_.end()) return is_all_batch_invariant();
  if (given->value != 0 && given->value != 1)
    refuse(batch_invariance, " is 0 or 1, not ", given->value);
  return given->value == 1;
}

Configuration Knobs::take_all(std::string_view prefix) {
  Configuration taken;
  for (const Choice& choice : current ? current->given_ : taken) {
    if (!choice.name.starts_with(prefix)) continue;
    taken.push_back({choice.name.substr(prefix.size()), ask(choice.name, {&choice.value, 1}, {})});
  }
  return taken;
}

std::vector<Configuration>* Knobs::wanted_schedules() {
  return current ? current->schedules_ : nullptr;
}

void Knobs::start_again() {
  if (current) current->asked_.clear();
}

void Knobs::check_all_used(const std::string& kernel) const {
  for (const Choice& choice : given_) {
    if (choice.name == batch_invariance && asked_batch_invariance_) continue;
    const auto is_it = [&](const Knob& knob) { return knob.taken.name == choice.name; };
    if (std::ranges::any_of(asked_, is_it)) continue;
    std::string names;
    for (const Knob& knob : asked_) names += " " + knob.taken.name;
    refuse(kernel, " has no tunable '", choice.name, "' for this call; it has",
           names.empty() ? " none" : names);
  }
}

}  // namespace kiln::detail
