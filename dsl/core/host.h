#pragma once

#include <string_view>

#include "../../compiler/targets/target.h"
#include "tensor.h"

// The host program: what a kernel's function says outside `launch`. It works on host values, the
// signed integers and bools that follow from the arguments' sizes and scalars.
namespace kiln {

/// Refuses a call for which `condition` is false.
KILN_API void require(const Operand& condition, std::string_view message);
/// The condition's value for this call. Calls that differ in it get another variant.
KILN_API bool choose(const Operand& condition);
/// The same, for a choice that gains only a little speed: a bundle for every size takes
/// `otherwise`, and so has one branch to compile.
KILN_API bool choose_or(const Operand& condition, bool otherwise);
/// The integer's value for this call. Each value gets its own variant.
KILN_API int64_t specialize(const Operand& value);
/// The least of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that is at least `extent`, but at most `limit`:
/// a tile extent that covers a run-time one, from few variants.
KILN_API int64_t choose_extent(const Operand& extent, int64_t limit);

struct OutputOptions {
  /// The caller may pass an input of the same type and rank as this output too.
  bool in_place = false;
};
/// The next output of the call, which the caller provides.
KILN_API Tensor output(const Values& shape, DType type, OutputOptions options = {},
                       Location where = Location::current());

struct WorkspaceOptions {
  bool zeroed = false;
};
/// Row-major global memory that lasts for one call.
KILN_API Tensor workspace(const Values& shape, DType type, WorkspaceOptions options = {},
                          Location where = Location::current());
/// Declares the call's arithmetic and memory traffic, for benchmarks. Evaluated in 64 bits.
KILN_API void work(const Operand& flops, const Operand& bytes);

KILN_API const Target& target();
/// The type of extents, block indices and loop indices: i32, or i64 for a call with huge tensors.
KILN_API DType index_type();
KILN_API Value sm_count(Location where = Location::current());
/// How many blocks of the next launch fit on the device at once, in whole clusters.
KILN_API Value resident_blocks(Location where = Location::current());

struct Grid {
  Grid(const Value& x, const Value& y = 1, const Value& z = 1) : extents{x, y, z} {}
  Grid(const std::same_as<Int> auto& x) : extents{x, 1, 1} {}
  Grid(int64_t x = 1) : extents{x, 1, 1} {}

  Values extents;
};

struct LaunchOptions {
  Grid grid;          ///< In blocks; x is a multiple of `cluster`.
  int warps = 0;      ///< 0: the roles' sum, or else enough for the largest tile.
  int cluster = 1;    ///< Blocks in a cluster, along x.
  int occupancy = 0;  ///< Limits registers so that this many blocks fit on an SM.
  int stages = 0;     ///< Depth of the pipelines that the compiler makes; 0 chooses, 1 makes none.
  bool cooperative = false;      ///< All blocks run at once, which allows `sync_grid`.
  bool dependent = false;        ///< May start early; the body calls `wait_for_previous_launch`.
  bool beside_previous = false;  ///< May run side by side with the launch before it.
};
/// Runs `body` in each block of a grid. Launches run in order.
KILN_API void launch(const LaunchOptions& options, const std::function<void()>& body,
                     Location where = Location::current());

/// This block's index, and the grid's extent.
KILN_API Value block(int axis = 0, Location where = Location::current());
KILN_API Value block_count(int axis = 0, Location where = Location::current());

}  // namespace kiln
