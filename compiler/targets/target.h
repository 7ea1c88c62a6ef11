#pragma once

#include <span>
#include <string_view>

#include "../../runtime/api.h"

namespace kiln {

/// What one kind of SM can do. Code decides by these features, never by the name.
struct Target {
  std::string_view name;
  int ptx_version = 0;   ///< Times ten. Code that needs a later version is stamped with that.
  int shared_bytes = 0;  ///< The most that one block can have.
  int sms = 0;           ///< Of a typical card; while a kernel is traced for a GPU, of that one.
  int max_cluster = 1;   ///< While a kernel is traced, no more than its device takes.
  bool fp8 = false;
  bool tma = false;  ///< Comes with `stmatrix`, `elect`, `try_wait` and byte counts on barriers.
  bool register_budgets = false;
  bool wgmma = false;
  bool launch_control = false;  ///< A cluster can take over the work of one that has not started.
  bool tensor_memory = false;   ///< Comes with tcgen05's products, block-scaled and paired too.
  bool tensor_memory_integers = false;
  bool warp_block_scales = false;  ///< `mma.sync` takes block-scaled operands.
};

KILN_API std::span<const Target> targets();
/// Throws if there is none of that name.
KILN_API const Target& target_named(std::string_view name);

}  // namespace kiln
