#pragma once

#include "compiler/analysis/data_flow.h"

namespace kiln::ir {

/// Among whom a value may differ. A tile counts as one value, which its block's threads share.
enum class Varies : uint8_t {
  by_cluster,  ///< All blocks of a cluster have the same, as with `block() / cluster_size()`.
  by_block,    ///< All threads of a role have the same, as with `block()`.
  by_thread,   ///< As with `thread()`.
};

inline Varies joined(Varies a, Varies b) { return std::max(a, b); }

class Uniformity {
 public:
  explicit Uniformity(LaunchOp launch);

  Varies of(ValueRange values) const;
  /// Of how often `op` is reached.
  Varies of_reaching(Operation* op) const;

  /// Whether all blocks of a cluster make this load alike.
  bool is_shared(LoadOp load) const {
    return of(load.getWindow()) == Varies::by_cluster && of_reaching(load) == Varies::by_cluster;
  }

 private:
  DataFlow<Varies> values_;
};

}  // namespace kiln::ir
