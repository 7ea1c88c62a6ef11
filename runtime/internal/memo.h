#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace kiln::detail {

/// Recent results, in slots that a hash picks. No thread waits: one that finds its slot in use goes
/// without it.
template <class Entry, size_t slot_count>
class Memo {
 public:
  constexpr Memo() = default;
  explicit Memo(const Entry& empty) {
    for (Slot& slot : slots_) slot.entry = empty;
  }

  /// Runs `action` on the slot's entry, if that is free, and says whether it was.
  template <class Action>
  bool use(uint64_t hash, const Action& action) const {
    Slot& slot = slots_[(hash >> 32) * slot_count >> 32];
    if (slot.busy.exchange(true, std::memory_order_acquire)) return false;
    const Release release{slot};
    action(slot.entry);
    return true;
  }

 private:
  struct Slot {
    std::atomic<bool> busy = false;
    Entry entry{};
  };
  struct Release {
    ~Release() { slot.busy.store(false, std::memory_order_release); }
    Slot& slot;
  };

  mutable std::array<Slot, slot_count> slots_{};
};

/// Adds a number to a hash, whose high bits then depend on all of its bits.
constexpr uint64_t mix(uint64_t hash, uint64_t number) {
  return (hash ^ (hash >> 32) ^ number) * 0x9e3779b97f4a7c15;
}

}  // namespace kiln::detail
