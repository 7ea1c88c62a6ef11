#pragma once

#include "kiln/kiln.h"

// How the tile-level products cut their work into blocks.
namespace kiln::kernels {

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

/// A persistent launch for at most this many tiles, which may start before the last one ends.
void launch_blocks(const Blocking& blocking, const Value& rows, const Value& columns,
                   const std::function<void()>& body, Location where = Location::current());

/// A workspace whose rows start on 16-byte boundaries, as asynchronous copies need.
Tensor aligned_workspace(Values shape, DType type);

inline bool is_half(DType type) { return type == f16 || type == bf16; }

}  // namespace kiln::kernels
