#pragma once

#include <optional>

#include "schedule.h"

namespace kiln {

/// Makes a grid with a block for each tile persistent: a running cluster cancels those that have
/// not started, and does their work. On a target without cluster launch control, each block just
/// does its own. The grid runs along x alone.
///
///   const BlockQueue blocks(5);
///   role({.warps = 4}, [&] { blocks.for_each([&](Value tile) { ... }); });
///   role({.warps = 1}, [&] { blocks.for_each([&](Value tile) { ... }); });
///   blocks.add_role();
class KILN_API BlockQueue {
 public:
  /// Before the roles. `warps` of each block call `for_each`, once.
  explicit BlockQueue(int warps, Location where = Location::current());

  /// Runs `body` with this block's index, and then with each that it takes over.
  void for_each(const std::function<void(const Value& block)>& body,
                Location where = Location::current()) const;
  /// Adds the role of one warp that asks for more work, where the target needs one.
  void add_role(Location where = Location::current()) const;

 private:
  void repeat(const std::function<void(const Value& block, const Value& parity)>& body) const;

  Value answer_;  // The shared address at which the hardware names the next block.
  std::optional<Barrier> answered_, ready_;
};

}  // namespace kiln
