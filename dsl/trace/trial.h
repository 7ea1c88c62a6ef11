#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace kiln::detail {

/// `usual`, unless KILN_TRIAL_<name> overrides it, for measuring the rules of tiling.
inline int64_t trial(const char* name, int64_t usual) {
  const char* text = std::getenv((std::string("KILN_TRIAL_") + name).c_str());
  return text ? std::atoll(text) : usual;
}

}  // namespace kiln::detail
