#pragma once

#include "runtime/device.h"
#include "runtime/internal/memo.h"

namespace kiln::cuda {

/// Encodes one GPU's tensor maps, and remembers recent ones.
class TensorMaps {
 public:
  /// `capability` is 90 for Hopper.
  TensorMaps(int ordinal, int capability) : ordinal_(ordinal), capability_(capability) {}

  void encode(const detail::TensorMapSpec& spec, void* map);
  /// Points an encoded map at other memory, and says whether it could.
  bool move(void* map, void* address) const;

 private:
  struct Encoded {
    detail::TensorMapSpec spec;
    std::array<std::byte, 128> bytes;
  };

  void encode_anew(const detail::TensorMapSpec& spec, void* map) const;
  bool driver_sets_fault_bit(bool im2col) const;

  int ordinal_, capability_;
  detail::Memo<Encoded, 1024> recent_;
};

}  // namespace kiln::cuda
