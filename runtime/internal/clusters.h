#pragma once

#include <optional>

#include "runtime/internal/executable.h"

// Cards of one target differ in how many blocks they take in a cluster: 16 on an H100, but fewer on
// an H20, a MIG slice or a green context. The limit also depends on the kernel, so the device is
// asked about each variant, and one that it refuses gives way to a variant with narrower clusters.
namespace kiln::detail {

/// Every card that has clusters takes this many blocks in one.
inline constexpr int narrowest_cluster_limit = 2;

int blocks_in_cluster(const Launch& launch);
int widest_cluster(const Plan& plan);
/// The next limit to compile for, after a cluster of `blocks`: 8, 4 and then 2.
int cluster_limit_below(int blocks);

struct Fitted {
  std::shared_ptr<const Variant> variant;
  std::optional<Loaded> loaded;  ///< If the device had to be asked.
  bool narrowed = false;  ///< The device refused the clusters that its target would have got.
};

/// Lowers `request.max_cluster` until `device`, if there is one, takes the variant's clusters.
Fitted compile_to_fit(const VariantSource& source, Request request, Device* device);

}  // namespace kiln::detail
