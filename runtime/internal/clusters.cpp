#include "runtime/internal/clusters.h"

#include <algorithm>
#include <bit>

#include "runtime/internal/text.h"

namespace kiln::detail {

int blocks_in_cluster(const Launch& launch) {
  return launch.cluster[0] * launch.cluster[1] * launch.cluster[2];
}

int widest_cluster(const Plan& plan) {
  int widest = 1;
  for (const Launch& launch : plan.launches) widest = std::max(widest, blocks_in_cluster(launch));
  return widest;
}

int cluster_limit_below(int blocks) { return std::bit_floor<unsigned>(blocks - 1); }

Fitted compile_to_fit(const VariantSource& source, Request request, Device* device) {
  Fitted fitted{source.compile(request)};
  while (device != nullptr) {
    const int widest = widest_cluster(fitted.variant->plan);
    if (widest <= narrowest_cluster_limit) break;
    fitted.loaded = load_variant(*fitted.variant, *device);
    if (fitted.loaded->clusters_fit) break;
    const std::string cause = concat(device->name(), " does not take clusters of ", widest);
    if (fitted.narrowed && widest > request.max_cluster) refuse(cause);
    request.max_cluster = cluster_limit_below(widest);
    try {
      fitted = {.variant = source.compile(request), .narrowed = true};
    } catch (const Error& error) {
      throw Error(concat(error.what(), "\n  ", cause), error.kind());
    }
  }
  return fitted;
}

}  // namespace kiln::detail
