#include "compiler/targets/target.h"

#include <array>
#include <string>

#include "runtime/error.h"

namespace kiln {

namespace {

constexpr Target since_hopper(Target target) {
  target.fp8 = target.tma = target.register_budgets = true;
  return target;
}

}  // namespace

std::span<const Target> targets() {
  constexpr int kib = 1024;
  static constexpr std::array all{
      Target{"sm_80", 80, 163 * kib, 108},
      Target{"sm_86", 80, 99 * kib, 82},
      Target{.name = "sm_89", .ptx_version = 80, .shared_bytes = 99 * kib, .sms = 128, .fp8 = true},
      since_hopper({.name = "sm_90a",
                    .ptx_version = 80,
                    .shared_bytes = 227 * kib,
                    .sms = 132,
                    .max_cluster = 16,
                    .wgmma = true}),
      since_hopper({.name = "sm_100a",
                    .ptx_version = 86,
                    .shared_bytes = 227 * kib,
                    .sms = 148,
                    .max_cluster = 16,
                    .launch_control = true,
                    .tensor_memory = true,
                    .tensor_memory_integers = true}),
      since_hopper({.name = "sm_103a",
                    .ptx_version = 88,
                    .shared_bytes = 227 * kib,
                    .sms = 148,
                    .max_cluster = 16,
                    .launch_control = true,
                    .tensor_memory = true}),
      since_hopper({.name = "sm_120a",
                    .ptx_version = 87,
                    .shared_bytes = 99 * kib,
                    .sms = 170,
                    .max_cluster = 8,
                    .launch_control = true,
                    .warp_block_scales = true}),
  };
  return all;
}

const Target& target_named(std::string_view name) {
  std::string known;
  for (const Target& target : targets()) {
    if (target.name == name) return target;
    known += (known.empty() ? "" : ", ") + std::string(target.name);
  }
  throw Error("unknown target '" + std::string(name) + "'; the targets are " + known);
}

}  // namespace kiln
