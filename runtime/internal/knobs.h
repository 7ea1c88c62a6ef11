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
  /// In the order of their first use.
  const std::vector<Knob>& asked() const { return asked_; }
  /// Throws if a given name was never asked for.
  void check_all_used(const std::string& kernel) const;

 private:
  Configuration given_;
  Misfit misfit_;
  std::vector<Knob> asked_;
  Knobs* outer_;
};

}  // namespace kiln::detail
