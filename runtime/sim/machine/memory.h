#pragma once

#include "runtime/sim/machine/machine.h"

// Addresses, and checked access to what they point at.
namespace kiln::sim {

/// Where an address leads.
struct Place {
  uint8_t* data = nullptr;
  Shadow* shadow = nullptr;  ///< Null where nothing is checked.
  Block* owner = nullptr;    ///< Of shared memory.
  bool is_global = false;
};

/// A range that one lane names.
struct Range {
  Space space = Space::generic;
  Word address = 0;
  uint64_t bytes = 0;
  uint32_t alignment = 1;
  bool write = false;
};

/// Gives a generic address its space, and any other the width that its space has.
void resolve_space(Range& range);
/// Returns no data if the range is misaligned or out of bounds.
Place try_locate(Warp& warp, int lane, Range range);
/// Throws the finding instead.
Place locate(Warp& warp, const Instruction& in, int lane, const Range& range);
/// The same, for a range that has to be in shared memory.
Place locate_shared(Warp& warp, const Instruction& in, int lane, const Range& range);

/// An ordinary access by `lanes`, with the instruction's order and scope.
Access access_by(Warp& warp, const Instruction& in, Lanes lanes, bool write);
/// Checks and records a read, or a write that the caller does. Returns whether all was defined.
bool touch(Access& access, const Place& place, uint64_t bytes);
void store(Access& access, const Place& place, const uint8_t* source, uint64_t bytes);
/// Where the poison in the first undefined byte of a range came from.
Origin origin_of(const Access& access, const Place& place, uint64_t bytes);
/// Marks a byte of shared memory as holding poison.
void store_poison(const Place& place, uint64_t byte, const Origin& origin);

/// The values that a warp loads or stores: each lane's bytes, then the next lane's.
struct LaneData {
  static constexpr int max_bytes = 32;

  explicit LaneData(uint32_t lane_bytes) : size(lane_bytes) {}
  uint8_t* of(int lane) { return bytes.data() + size_t{size} * lane; }

  uint32_t size;
  Lanes poisoned = 0;
  Origin origin;
  std::array<uint32_t, warp_size> poison;  ///< For lanes in `poisoned`: a bit for each byte.
  alignas(32) std::array<uint8_t, size_t{warp_size} * max_bytes> bytes;
};

/// Each of `lanes` accesses the address in operand `address`.
void load_lanes(Warp& warp, const Instruction& in, int address, Lanes lanes, LaneData& data);
void store_lanes(Warp& warp, const Instruction& in, int address, Lanes lanes, LaneData& data);

/// One instruction's strong accesses, which may release and acquire through their addresses.
class StrongAccess {
 public:
  StrongAccess(Warp& warp, const Instruction& in) : warp_(warp), in_(in) {}

  /// Holds off other clusters' strong accesses to the place.
  std::unique_lock<std::mutex> lock(const Place& place);
  void read(const Place& place, int lane, const uint8_t* value, uint32_t bytes);
  /// `continues` is true for a read-modify-write, which keeps what earlier writes released.
  void write(const Place& place, Lanes lanes, bool continues);
  /// Says whether the reads look like a spin.
  Step finish();

 private:
  Flags& flags(const Place& place);
  void prepare_release(Lanes lanes);

  Warp& warp_;
  const Instruction& in_;
  Word fingerprint_ = 0;
  Wait wait_;
  Lanes released_by_ = 0;
  std::array<Clock, 3> released_;  ///< By scope.
  Clock exported_;
};

}  // namespace kiln::sim
