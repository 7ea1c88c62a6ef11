#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/internal/bound_call.h"

// What `tune` found, and the file that keeps it; docs/tuning.md gives the format.
namespace kiln::detail {

struct Winner {
  std::string target, card;
  std::vector<Argument> arguments;  ///< Of the tuned call, one for each parameter.
  Configuration configuration;
  double seconds = 0;
};

/// KILN_TUNING_FILE, or else a file beside the cache. Empty if there is no home folder either.
std::string tuning_file();
/// A kernel's winners, the oldest first. Lines that are damaged, or of a newer Kiln, are skipped.
std::vector<Winner> read_winners(const Interface& interface);
void store_winner(const Interface& interface, const Winner& winner);

/// Those for `target` and the dtypes, layouts and constants of `call`, one for each class of sizes:
/// the latest for `card`, or else the latest for any card.
std::vector<Winner> winners_for(std::vector<Winner> all, std::string_view target,
                                std::string_view card, const BoundCall& call);
/// Whether each extent rounds up to the same power of two in both.
bool same_class_of_sizes(std::span<const Argument> a, std::span<const Argument> b);

/// Adds and gives the guard that an argument's extent is from `least` to `most`.
ExprId guard_extent(Plan& plan, int argument, int axis, int64_t least, int64_t most);
/// `variant`, guarded so that it serves only the class of sizes of `parameters`.
std::shared_ptr<const Variant> confine(const Variant& variant,
                                       std::span<const Argument> parameters);
/// A winner's own `require`s may rule out other sizes of its class, which the untuned code serves.
void guard_requirements(Plan& plan);

}  // namespace kiln::detail
