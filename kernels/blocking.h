#pragma once

#include "kiln/kiln.h"

// How the tile-level products cut their work into blocks.
namespace kiln::kernels {

/// Guards cannot read the device, and an error here costs only speed.
inline constexpr int typical_sms = 132;

struct Blocking {
  int64_t m, n, k;
  int warps;
  int cluster = 1;
  int occupancy = 1;  ///< Of two blocks on an SM, one multiplies while the other stores.
};

/// The one of `choices` that should be fastest for an [m,n] result, or the tuner's "blocking".
/// Each of `ragged` groups of rows ends in a partial tile.
Blocking choose_blocking(const std::vector<Blocking>& choices, const Value& m, const Value& n,
                         const Value& ragged = 0);

/// A persistent launch for at most this many tiles.
void launch_blocks(const Blocking& blocking, const Value& rows, const Value& columns,
                   const std::function<void()>& body, Location where = Location::current());

/// Like `aligned`, but the last axis must be the contiguous one.
Tensor in_aligned_rows(const Tensor& tensor);

inline bool is_half(DType type) { return type == f16 || type == bf16; }

}  // namespace kiln::kernels
