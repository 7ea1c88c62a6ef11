#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/internal/bound_call.h"
#include "runtime/internal/evaluator.h"
#include "runtime/internal/growing_list.h"

namespace kiln::detail {

/// A variant's entry points on one device, one for each launch.
struct Loaded {
  uint64_t device_serial = 0;
  int sm_count = 0;
  std::vector<Function> functions;
  std::vector<int> resident_blocks;
  bool clusters_fit = true;  ///< If not, the variant cannot be launched there.
};

Loaded load_variant(const Variant& variant, Device& device);

/// A variant, made ready to be matched against calls and launched.
class Executable {
 public:
  /// A JIT kernel gives each class of arguments its own code; a bundle takes any code that is
  /// right.
  enum class Matching { exact, sufficient };

  /// `only_on` is the serial of the one device that the variant's clusters were narrowed for, or 0.
  Executable(const Interface& interface, std::shared_ptr<const Variant> variant, Matching matching,
             bool checked, uint64_t only_on = 0, std::optional<Loaded> loaded = {});

  const std::shared_ptr<const Variant>& variant() const { return variant_; }
  const Plan& plan() const { return variant_->plan; }
  bool checked() const { return checked_; }
  /// See `anchors_of`.
  const std::optional<std::vector<int>>& anchors() const { return anchors_; }
  /// A retired variant serves no new call, but lives on for those that have it.
  bool retired() const { return retired_.load(std::memory_order_relaxed); }
  void retire() const { retired_ = true; }

  /// If true, `values` holds the first stage. Outputs that are missing or of the wrong type are
  /// taken to be row-major, so that `check` can name the mistake.
  bool serves(const BoundCall& call, Values& values) const;
  /// The first argument that breaks the signature, or -1.
  int first_mismatch(const BoundCall& call) const;
  /// Throws for a broken requirement or a wrong output.
  void check(const BoundCall& call, const Values& values) const;
  TensorView output(int index, const Values& values) const;

  /// Whether its clusters are right for `device`, or with none, for its target.
  bool suits(Device* device) const;
  const Loaded& load(Device& device) const;
  /// Runs the stage of the device or of the workspace, and checks its requirements.
  void advance(Stage stage, const BoundCall& call, const Environment& environment,
               Values& values) const;

 private:
  bool accepts(const BoundCall& call, int index) const;
  bool has_type_of_output(const BoundCall& call, int index) const;
  bool serves_complete(const BoundCall& call, Values& values) const;
  bool serves_incomplete(const BoundCall& call, Values& values) const;
  void check_requirements(Stage stage, const BoundCall& call, const Values& values) const;

  std::shared_ptr<const Variant> variant_;
  Matching matching_;
  bool checked_;
  uint64_t only_on_;
  mutable std::atomic<bool> retired_ = false;
  Evaluator evaluator_;
  std::optional<std::vector<int>> anchors_;
  std::vector<ArgumentKey> keys_;
  std::array<std::vector<const Requirement*>, 3> requirements_;  // By stage.
  mutable std::mutex load_mutex_;
  mutable GrowingList<Loaded> loaded_;
};

LaunchConfig config_of(const Launch& launch);
bool is_empty(const TensorMap& map, const Values& values);

}  // namespace kiln::detail
