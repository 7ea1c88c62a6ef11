#pragma once

#include "dsl/kiln.h"

// How the tile-level products cut their work into blocks.
namespace kiln::kernels {

/// Guards cannot read the device, and an error here costs only speed.
inline constexpr int typical_sms = 132;

/// On Hopper, a tile of four warps gets a second consumer, which multiplies while the first stores.
struct Blocking {
  int64_t m, n, k;
  int warps;
  int cluster = 1;
  bool split = false;  ///< As in `Tiling`; only `launch_product` can.
  int occupancy = 0;
};

/// What decides how long a blocking takes.
struct Workload {
  Value m, n, k;
  /// So much of K takes the tensor cores a cycle for each 32 elements of the result.
  int64_t unit = 64;
  /// Tenths of a cycle to fetch that much of K, for each row of a tile and for each column.
  int row_cost = 20, column_cost = 20;
  Value groups = 0;  ///< Of rows, each of which ends in a partial tile.
};

/// The one of `choices` that should be fastest, or that the tunable `name` picks.
Blocking choose_blocking(const std::vector<Blocking>& choices, const Workload& load,
                         std::string_view name = "blocking");

/// A persistent launch for at most this many tiles.
void launch_blocks(const Blocking& blocking, const Value& rows, const Value& columns,
                   const std::function<void()>& body, Location where = Location::current());

/// The f32 accumulator of tile (i, j) over some steps along K.
using TileProduct = std::function<Value(const Value& i, const Value& j, const Value& first_step,
                                        const Value& end_step)>;
/// Fills the matrix `c` with a product whose inner extent is `depth`.
void launch_product(const Blocking& blocking, const Tensor& c, const Value& depth,
                    const TileProduct& product_of, Location where = Location::current());

/// Like `aligned`, but the last axis must be the contiguous one.
Tensor in_aligned_rows(const Tensor& tensor);

inline bool is_half(DType type) { return type == f16 || type == bf16; }

}  // namespace kiln::kernels
