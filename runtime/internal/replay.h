#pragma once

#include <array>
#include <cstdint>

#include "kiln/runtime/kernel.h"
#include "kiln/runtime/plan.h"

namespace kiln::detail {

/// Programs make the same calls over and over, on the same memory. From its third time on, such a
/// call goes straight to the device, with the launch that its checks and its plan gave before.
class Replay {
 public:
  static constexpr size_t most_words = 64;

  /// `edition` names a kernel for as long as it answers each call in the same way.
  Replay(uint64_t edition, Device& device, const Call& call);

  /// Launches if the call is known, and says whether it was.
  bool run(const char* name, void* stream) const;
  /// Notes that this one launch, with no workspace, was all that the call did.
  void offer(Function function, const LaunchConfig& config, const Launch& launch,
             void* const* arguments) const;

 private:
  Device& device_;
  std::array<uint64_t, most_words> words_;  // All that the call says.
  size_t size_ = 0;                         // 0 for a call that is never replayed.
  uint64_t hash_ = 0;
};

}  // namespace kiln::detail
