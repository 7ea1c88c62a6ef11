#pragma once

#include <array>
#include <cstdint>

#include "runtime/internal/executable.h"

namespace kiln::detail {

/// Programs make the same calls over and over, on the same memory or on new. From its third time
/// on, such a call goes straight to the device, with the launch that its checks and its plan gave
/// before, moved to its addresses.
class Replay {
 public:
  static constexpr size_t most_words = 64, most_tensors = 12;

  /// `edition` names a kernel for as long as it answers each call in the same way.
  Replay(uint64_t edition, Device& device, const Call& call);

  /// Launches if the call is known, and says whether it was.
  bool run(const char* name, void* stream) const;
  /// Notes that this one launch, with no workspace, was all that the call did.
  void offer(const Executable& executable, const BoundCall& call, const Values& values,
             Function function, const LaunchConfig& config, void* const* arguments) const;

  struct Record;

 private:
  void add_word(uint64_t word);
  void add(const Argument& argument);
  void add(const Named& named);
  bool fits() const { return size_ <= most_words && tensor_count_ <= most_tensors; }
  bool move_here(Record& record) const;

  Device& device_;
  std::array<uint64_t, most_words> words_;  // All that the call says, but for high address bits.
  std::array<const Argument*, most_tensors> tensors_;
  size_t size_ = 0, tensor_count_ = 0;
  uint64_t hash_ = 0;
};

}  // namespace kiln::detail
