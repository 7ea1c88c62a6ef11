#pragma once

#include <memory>
#include <optional>

#include "runtime/kernel.h"
#include "tools/kiln/bench/cases.h"
#include "tools/kiln/bench/cublas.h"
#include "tools/kiln/environment.h"

namespace kiln::bench {

struct Measurement {
  double seconds = 0;
  std::string baseline;  ///< Empty if there is none.
  double baseline_seconds = 0;
  std::optional<int64_t> flops;
  int64_t bytes = 0;
  std::vector<std::string> checked_against;
  int registers = 0;  ///< The most that any of its launches uses.
  std::vector<std::string> warnings;
};

struct Settings {
  std::optional<std::string> against;
  std::optional<DType> dtype;
  double seconds = 0;
};

/// Checks and times cases on one device.
class Bench {
 public:
  Bench(Device& device, cli::Catalog kernels, Settings settings);

  /// Compiles the cases on all cores. Any error is left for `measure` to meet again.
  void compile_ahead(std::span<const Case> cases) const;
  /// Throws if the case cannot run or its result is wrong.
  Measurement measure(const Case& words);

 private:
  cli::Catalog kernels_;
  Settings settings_;
  std::unique_ptr<Rig> rig_;
  std::optional<Cublas> cublas_;
};

}  // namespace kiln::bench
