#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "runtime/sim/ptx/program.h"

// Reading unwritten memory is no fault in itself: padding is often copied, or masked away. So the
// bytes of a register that came from such memory are marked as poison, which spreads through
// arithmetic and is reported where it reaches global memory, an address or a branch.
namespace kiln::sim {

struct Block;

/// The read that poison began with.
struct Origin {
  const uint8_t* byte = nullptr;  ///< Null for a shuffle from a lane that took no part.
  const Block* owner = nullptr;   ///< Null for global memory.
  uint32_t pc = 0;
  uint16_t warp = 0, lane = 0;
};

class Poison {
 public:
  struct Row {
    Lanes lanes = 0;
    std::array<uint8_t, warp_size> bytes{};  ///< A bit for each byte of each lane.
    Origin origin;

    void set(int lane, uint8_t poisoned) {
      bytes[lane] = poisoned;
      lanes = poisoned != 0 ? lanes | lane_bit(lane) : lanes & ~lane_bit(lane);
    }
  };

  /// False until the warp first reads unwritten memory; until then nothing is followed.
  bool active() const { return !rows_.empty(); }
  void activate(uint32_t rows) { rows_.resize(rows); }
  void reset() {
    rows_.clear();
    locals_.clear();
  }
  Row& operator[](uint32_t row) { return rows_[row]; }
  const Row& operator[](uint32_t row) const { return rows_[row]; }

  /// A bit for each poisoned one of up to 32 bytes of a lane's local memory. Any sets `origin`.
  uint32_t in_local(int lane, uint32_t offset, uint32_t bytes, Origin& origin) const;
  void set_local(int lane, uint32_t offset, uint32_t bytes, uint32_t poisoned,
                 const Origin& origin);

 private:
  std::vector<Row> rows_;
  std::unordered_map<uint32_t, Origin> locals_;  ///< By offset and lane.
};

/// Marks the results of an instruction that is about to run.
void spread_poison(Warp& warp, const Instruction& in, Lanes lanes);
void clear_poison(Warp& warp, const Instruction& in, Lanes lanes);
/// Reports poison in a row. `use` completes "the value ...".
void require_defined(Warp& warp, const Instruction& in, uint32_t row, Lanes lanes, const char* use);
void report_poison(Warp& warp, const Instruction& in, int lane, const Origin& origin,
                   const char* use);

}  // namespace kiln::sim
