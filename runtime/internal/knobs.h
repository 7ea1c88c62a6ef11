#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/kernel.h"

namespace kiln::detail {

/// While it lives, it answers this thread's calls of `tunable`, and notes what they ask.
class KILN_API Knobs {
 public:
  struct Knob {
    Choice taken;
    std::vector<int64_t> candidates;
  };
  /// A stored winner may be older than the kernel's source, so what no longer fits is passed over.
  enum class Misfit { refuse, ignore };

  Knobs(Configuration given, Misfit misfit);
  Knobs(const Knobs&) = delete;
  Knobs& operator=(const Knobs&) = delete;
  ~Knobs();

  static int64_t ask(std::string_view name, std::span<const int64_t> candidates,
                     std::optional<int64_t> untuned);
  /// Unlike a tunable it changes results, so it is not among those `asked`.
  static bool ask_batch_invariance();
  /// The given choices whose names begin with `prefix`. They count as asked for.
  static Configuration take_all(std::string_view prefix);
  /// Where to list the other schedules of the kernel being compiled; null if nobody asks.
  static std::vector<Configuration>* wanted_schedules();
  void collect_schedules(std::vector<Configuration>& list) { schedules_ = &list; }
  /// Before a trace of another branch, whose tunables may have other untuned values.
  static void start_again();
  /// In the order of their first use.
  const std::vector<Knob>& asked() const { return asked_; }
  /// Throws if a given name was never asked for.
  void check_all_used(const std::string& kernel) const;

 private:
  Configuration given_;
  Misfit misfit_;
  std::vector<Knob> asked_;
  bool asked_batch_invariance_ = false;
  std::vector<Configuration>* schedules_ = nullptr;
  Knobs* outer_;
};

/// Whether `KILN_BATCH_INVARIANT` asks it of all kernels.
bool is_all_batch_invariant();

}  // namespace kiln::detail
