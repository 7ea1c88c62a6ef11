#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "runtime/sim/checks/clock.h"

namespace kiln::sim {

struct Warp;
struct Block;

enum class Via : uint8_t {
  thread,
  cp_async,
  st_async,
  barrier_init,
  barrier_use,
  tensor_map,  ///< A copy reads its map.
  // The async proxy.
  bulk,
  wgmma,
  tensor_core,      ///< tcgen05.mma and cp.
  tensor_transfer,  ///< tcgen05.ld and st.
  tensor_release,   ///< tcgen05.dealloc.
};

/// One access to a 16-byte cell.
struct Record {
  static constexpr uint8_t same_for_all = 7;

  Stamp stamp;
  uint32_t pc : 24 = 0;
  Via via : 8 = Via::thread;
  uint16_t bytes = 0;  ///< A bit for each byte of the cell.
  bool write : 1 = false;
  bool strong : 1 = false;    ///< Atomic, volatile or relaxed, at `scope`.
  bool replica : 1 = false;   ///< It wrote what an unordered write had written.
  bool observes : 1 = false;  ///< A strong access whose thread learns the value.
  bool observed : 1 = false;  ///< A strong write that such an access has followed.
  Scope scope : 2 = Scope::block;
  /// Neighbouring lanes share a record: from `first_byte` on, each has 2^lane_shift bytes.
  uint8_t first_byte : 4 = 0;
  uint8_t lane_shift : 3 = same_for_all;

  Lanes lanes_at(int byte) const {
    if (lane_shift == same_for_all) return stamp.lanes;
    return lane_bit(first_lane(stamp.lanes) + ((byte - first_byte) >> lane_shift));
  }
};

/// An access to a range, which is checked against the shadow and then recorded in it.
struct Access {
  Record record;
  Warp* warp = nullptr;
  /// If not empty, the access must be safe for each of these warps, taken as wholes.
  std::span<Warp* const> collective;
  /// If not 0, the record's lanes are neighbours and each takes this many bytes of the range.
  uint32_t lane_bytes = 0;
  bool modifies = false;            ///< A write that reads too.
  const Block* owner = nullptr;     ///< Of shared memory.
  const uint8_t* source = nullptr;  ///< What a write stores; null if the caller stores it.
  /// Earlier accesses already found safe, since a range meets the same few again and again.
  std::array<Record, 8> cleared{};
  Stamp known;  ///< The last stamp looked up, with the lanes of it that the whole warp follows.
};

/// The last accesses to each byte of a range of memory, and which bytes have been written.
class Shadow {
 public:
  static constexpr uint64_t cell_bytes = 16;

  /// `base` is a multiple of 16. `defined` has a mask for each cell, or is null if all is defined.
  Shadow(uint8_t* base, uint64_t bytes, uint16_t* defined, bool is_global);
  Shadow(const Shadow&) = delete;
  Shadow& operator=(const Shadow&) = delete;
  ~Shadow();

  /// Throws on a race or a missing fence. Returns whether every byte had been written before.
  bool access(Access& access, uint8_t* data, uint64_t size);
  bool is_defined(const uint8_t* byte) const {
    const uint64_t offset = byte - base_;
    return defined_ == nullptr || (defined_[offset / cell_bytes] >> (offset % cell_bytes) & 1);
  }
  void undefine(const uint8_t* byte) {
    const uint64_t offset = byte - base_;
    defined_[offset / cell_bytes] &= ~(1U << (offset % cell_bytes));
  }
  /// Forgets every access.
  void clear();

 private:
  struct Cell;
  struct Page;

  Page& page_at(uint64_t index);
  void access_cell(Access& access, Page& page, Cell& cell, Record record, const uint8_t* data,
                   const uint8_t* source);
  void remember(Access& access, Page& page, Cell& cell, const Record& record);

  uint8_t* base_;
  uint16_t* defined_;
  bool is_global_;
  std::vector<std::atomic<Page*>> pages_;
};

}  // namespace kiln::sim
