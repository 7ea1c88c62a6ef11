#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernel.h"

namespace kiln {

/// What became of one configuration.
struct Trial {
  enum class Outcome {
    right,
    skipped,  ///< It did not compile, or is ruled out by a requirement or by its spills.
    wrong,    ///< Its result differs from the reference's, or the simulator found a fault.
  };

  Configuration configuration;
  Outcome outcome = Outcome::right;
  std::string reason;             ///< Why it is skipped or wrong.
  std::optional<double> seconds;  ///< Only on a GPU.
};

struct TuneOptions {
  /// A kernel with the same parameters, whose results are right. By default the untuned one.
  std::optional<Kernel> reference;
  /// How long the fastest few race at the end.
  double seconds = 0.5;
  /// Called on this thread after each configuration's first runs.
  std::function<void(const Trial& trial, size_t done, size_t total)> progress;
};

struct Tuning {
  std::vector<Trial> trials;     ///< The untuned configuration is first.
  std::optional<size_t> winner;  ///< None on the simulator, which checks but cannot time.
  std::string file;              ///< Where the winner is stored.
};

/// Compiles every configuration of the kernel's `tunable`s, and checks and times each on copies of
/// the call's tensors, which are made up where they have no address. Later calls of like sizes get
/// the winner, in every process and in bundles. Throws if no configuration is right.
KILN_API Tuning tune(const Kernel& kernel, Device& device, const Call& call,
                     const TuneOptions& options = {});

}  // namespace kiln
