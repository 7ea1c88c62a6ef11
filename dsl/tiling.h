#pragma once

#include "kiln/dsl/tensor.h"

namespace kiln {

/// How to cut a product of [M,K] by [K,N] into tiles, and how to run one.
struct Tiling {
  int64_t m = 128, n = 128, k = 32;
  int warps = 4;    ///< That share one tile.
  int copies = 1;   ///< Groups of such warps, which take the tensor cores in turn.
  int cluster = 1;  ///< Blocks with neighbouring rows, which share their column's operand.
  int stages = 3;   ///< As many as fit beside an epilogue's buffers.
};

struct TilingOptions {
  bool turns = false;  ///< The kernel can run several copies.
  int accumulators = 1;
};

/// The tiling that should be fastest for this target, these sizes and this type of input. It is
/// the tunable "tiling", so the tuner tries the others.
KILN_API Tiling choose_product_tiling(const Operand& m, const Operand& n, const Operand& k,
                                      DType input, TilingOptions options = {});

}  // namespace kiln
