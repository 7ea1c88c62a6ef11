#pragma once

#include "dsl/kiln.h"

// How the library's products are launched, whatever their loops load.
namespace kiln::kernels {

using Tilings = std::vector<TilingChoice>;

inline Tiling whole(int64_t m, int64_t n, int64_t k, int warps) { return {m, n, k, warps}; }
/// A tile of four warps, with a second consumer that multiplies while the first stores.
inline Tiling in_turn(int64_t m, int64_t n, int64_t k) { return {m, n, k, 4, 2}; }
inline Tiling in_pairs(Tiling tiling) {
  tiling.cluster = 2;
  return tiling;
}
inline Tiling with_split(Tiling tiling) {
  tiling.split = true;
  return tiling;
}

/// A persistent launch for at most this many tiles.
void launch_blocks(const Tiling& tiling, const Value& rows, const Value& columns,
                   const std::function<void()>& body, Location where = Location::current());

/// The accumulator of one tile, over its steps along K.
using TileProduct = std::function<Value(const TileWork& work)>;

/// Launches a product of the workload's sizes, whose results go to `epilogue`.
void launch_product(const Tiling& tiling, const Workload& load, const TileProduct& product_of,
                    const Epilogue& epilogue, Location where = Location::current());

/// Stores to a matrix, or to a batch of them.
Epilogue store_to(const Tensor& c);

/// The type in which products of `input` are added up.
inline DType sum_type(DType input) {
  return size_of(input) == 8 ? input : is_float(input) ? f32 : i32;
}

/// Like `aligned`, but the last axis must be the contiguous one.
Tensor in_aligned_rows(const Tensor& tensor);

inline bool is_half(DType type) { return type == f16 || type == bf16; }

}  // namespace kiln::kernels
