#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/device.h"
#include "runtime/sim/checks/shadow.h"

namespace kiln::sim {

/// A tensor that a launch may touch.
class View {
 public:
  View(std::string_view name, const TensorView& tensor);
  View(std::string_view name, uint64_t address, uint64_t bytes);
  View(const detail::Region& region, bool checks);

  /// Whether all of the range is elements, and none of it a gap between rows.
  bool holds(uint64_t address, uint64_t bytes) const;
  /// Such as "x[3,5]".
  std::string describe(uint64_t address) const;
  /// The lowest address in an element that has not been written.
  std::optional<uint64_t> first_unwritten() const;

  std::string name;
  TensorView tensor;
  uint64_t begin = 0, end = 0;
  /// A mask for each 16 bytes, if some may be unwritten.
  uint16_t* defined = nullptr;
  bool is_settled = false;  ///< No launch that may still run writes it.

 private:
  struct Axis {
    uint64_t extent, stride;  ///< The stride is positive, and counts bytes.
    int index;
  };

  std::vector<Axis> axes_;  ///< From the largest stride down.
  bool has_gaps_ = false;
};

/// Views whose bytes overlap, with the shadow that they share.
struct Arena {
  uint64_t begin = 0, end = 0;
  std::vector<const View*> views;
  std::unique_ptr<Shadow> shadow;  ///< Null if nothing is checked or nothing can be written.

  bool can_write(uint64_t address, uint64_t bytes) const;
};

class GlobalMemory {
 public:
  GlobalMemory(std::vector<View> views, bool checks);

  /// Null unless one arena holds all of the range.
  const Arena* find(uint64_t address, uint64_t bytes) const;
  bool is_settled(uint64_t address) const;
  /// The element at an address, or where the address lies from the nearest tensor.
  std::string describe(uint64_t address) const;

 private:
  std::vector<View> views_;
  std::vector<Arena> arenas_;
};

}  // namespace kiln::sim
