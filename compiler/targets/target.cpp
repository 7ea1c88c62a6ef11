#include "compiler/targets/target.h"

#include <array>
#include <string>

#include "runtime/error.h"

namespace kiln {

std::span<const Target> targets() {
  constexpr int kib = 1024;
  static constexpr std::array all{
      Target{"sm_80", 80, 163 * kib},
      Target{"sm_86", 80, 99 * kib},
      Target{"sm_89", 80, 99 * kib, 1, true},
      Target{"sm_90a", 80, 227 * kib, 16, true, true, true, true},
      Target{"sm_100a", 86, 227 * kib, 16, true, true, true, false, true, true, true},
      Target{"sm_103a", 88, 227 * kib, 16, true, true, true, false, true, true},
      Target{"sm_120a", 87, 99 * kib, 8, true, true, true, false, true, false, false, true},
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
