#pragma once

#include <optional>
#include <string_view>

#include "schedule.h"

// Blackwell's tensor memory, at the explicit level, where the author synchronises. A tile-level
// `mma` uses it by itself.
namespace kiln {

/// A matrix in tensor memory, or some of its columns.
struct KILN_API TensorMemory {
  TensorMemory columns(const Operand& begin, int64_t count) const;

  Value allocation;
  Value first_column;  ///< In elements.
  Shape shape;
  DType dtype = f32;
  bool pair = false;
};

struct TensorMemoryOptions {
  /// Blocks 2i and 2i + 1 of the cluster run each product together. Each has its own rows of A and
  /// of the result, and half of B's columns; the even one starts it.
  bool pair = false;
  std::string_view name = "tensor memory";
};

/// It lasts as long as the block. Its rows are a multiple of 64, and of 128 in a pair; each row is
/// a multiple of 16 bytes. Inside a role that has copies, each copy gets its own.
KILN_API TensorMemory tensor_memory(const Shape& shape, DType type,
                                    TensorMemoryOptions options = {},
                                    Location where = Location::current());

/// The matrix as a tensor, for the layout algebra, `gemm` and `copy`.
KILN_API Tensor make_tensor(const TensorMemory& matrix);

/// These two take a role of whole warpgroups, and each warp's share is done when they return.
KILN_API Value load(const TensorMemory& source, Location where = Location::current());
KILN_API void store(const TensorMemory& destination, const Operand& value);

/// How the elements of block-scaled operands are stored, in tensors of u8.
enum class BlockFormat : uint8_t {
  mxfp8_e4m3,
  mxfp8_e5m2,
  mxfp6_e2m3,  ///< Each 16 elements are packed, low bits first, into 12 of 16 bytes.
  mxfp6_e3m2,
  mxfp4,  ///< Two elements a byte, the first in the low bits.
  nvfp4,  ///< Likewise, with an e4m3 scale for each 16; the others have a power of two for each 32.
};

/// Stores u8 scales [rows, count] as products read them. The rows are a multiple of 128, and the
/// count of 4. `destination` is u32[128, rows * count / 128].
KILN_API void store_scales(const TensorMemory& destination, const Tensor& scales,
                           Location where = Location::current());

struct BlockScales {
  BlockFormat format = BlockFormat::mxfp8_e4m3;
  /// From `store_scales`, for A's rows and all of B's columns: the same columns of two matrices.
  TensorMemory a, b;
};

struct ProductOptions {
  Value keep = true;  ///< If false, the accumulator counts as zero.
  std::optional<BlockScales> scales;
};

/// One thread of the role starts `acc += a b`, for shared a[M,K] and b[K,N].
KILN_API void start_mma(const Tensor& a, const Tensor& b, const TensorMemory& acc,
                        const ProductOptions& options = {}, Location where = Location::current());
KILN_API void start_mma(const TensorMemory& a, const Tensor& b, const TensorMemory& acc,
                        const ProductOptions& options = {}, Location where = Location::current());
/// The barrier gets one arrival when the role's products so far are done: in this block, or else in
/// each block of the cluster that `blocks` has a bit for.
KILN_API void arrive_after_products(const Barrier& barrier, const Value& blocks = {},
                                    Location where = Location::current());

}  // namespace kiln
