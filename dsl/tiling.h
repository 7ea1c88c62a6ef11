#pragma once

#include "../compiler/targets/budget.h"
#include "core/tensor.h"

namespace kiln {

/// How the blocks of a cluster divide their work.
enum class ClusterAxis : uint8_t {
  m,  ///< Their tiles are in one column, so they share its operand, b.
  n,  ///< Their tiles are in one row, so they share a.
  k,  ///< They take parts of one tile's steps, and add them through shared memory.
};

/// How to cut a product of [M,K] by [K,N] into tiles, and how to run one.
struct Tiling {
  int64_t m = 128, n = 128, k = 32;
  int warps = 4;    ///< That share one tile.
  int copies = 1;   ///< Groups of such warps, which take the tensor cores in turn (ping-pong).
  int cluster = 1;  ///< Blocks that lie along `cluster_axis`.
  int stages = 3;   ///< As many as fit beside an epilogue's buffers.
  /// Blocks share out the steps of the tiles that would leave some of them idle.
  bool split = false;
  /// The tiles are those of the transposed product, since tensor cores allow few columns only.
  bool transposed = false;
  ClusterAxis cluster_axis = ClusterAxis::m;
  int occupancy = 1;  ///< So many blocks' stages fit on an SM.

  int blocks_along(ClusterAxis axis) const { return axis == cluster_axis ? cluster : 1; }
};

/// What the kernel can do beyond one whole tile for each block at a time.
struct TilingOptions {
  bool turns = false, split = false, transposed = false;
  Value batches = 1;
  /// The epilogue combines a row's elements, which a transposed tile must exchange between threads.
  bool mixes_columns = false;
  /// It follows `Tiling::cluster_axis`, as a `TileScheduler` does.
  bool any_cluster_axis = false;
  /// Whether K has stride 1 in each operand. Only then is the other extent quick to cut finely.
  bool a_along_k = true, b_along_k = false;
};

/// The tiling that should be fastest for this target, these sizes and this type of input. It is
/// the tunable "tiling", so the tuner tries the others.
KILN_API Tiling choose_product_tiling(const Operand& m, const Operand& n, const Operand& k,
                                      DType input, const TilingOptions& options = {});

/// A product of [m,k] by [k,n], as the cost model sees it.
struct Workload {
  struct Side {
    bool along_k = true;  ///< K has stride 1.
    /// In percent of a plain operand's: its size, and the time that an SM takes to fetch a tile.
    int bytes = 100, time = bytes;
  };

  Value m, n, k;
  DType input = bf16;
  Side a, b;
  Value batches = 1;
  Value groups = 0;  ///< Of rows, each with a `b` of its own and a partial last tile.
  int64_t taps = 1;  ///< So many elements of `a` are one in memory, as in a convolution.
};

/// A tiling, and by how many percent the model must find it faster than the others. Each that is
/// chosen costs a compilation, so those that seldom win by much get a margin.
struct TilingChoice {
  TilingChoice(const Tiling& t, std::optional<int> percent = 0) : tiling(t), margin(percent) {}

  Tiling tiling;
  std::optional<int> margin;  ///< With none, only the tuner takes it.
  /// A single product with up to so many rows has a margin of its own, if K is at most 16 times N.
  /// A bundle for every size ignores that.
  int64_t few_rows = 0;
  std::optional<int> margin_with_few;
  /// If not 0, `n` is only a limit. It is cut to a multiple of this, so that the tiles of
  /// `few_rows` fill their waves.
  int fitted_by = 0;
};

/// The same model's choice among your own tilings, of which the first must have no split and no
/// cluster. It is the tunable `name`, if that is not empty. Stages are left to the compiler.
KILN_API Tiling choose_tiling(const std::vector<TilingChoice>& choices, const Workload& load,
                              std::string_view name, Location where = Location::current());

/// About how many clusters of so many blocks `target()` runs at once, with one block on each SM. It
/// is for rules that choose a variant, which a bundle must do before it knows its device.
KILN_API int typical_clusters(int blocks);

/// Whether a global tensor is known to have an axis of stride 1 whose runs all start on 16-byte
/// boundaries, as TMA and `cp.async` need.
KILN_API bool suits_async_copies(const Tensor& tensor);

}  // namespace kiln
