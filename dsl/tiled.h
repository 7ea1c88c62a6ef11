#pragma once

#include <string>

#include "../compiler/layout/layout.h"
#include "core/tensor.h"

// Choosing which thread holds which element, as in CuTe.
namespace kiln {

/// `layout` maps (thread, value) to a column-major index into a tile of `shape`.
struct ThreadValueLayout {
  Shape shape;
  Layout layout;
};

/// CuTe's `make_tiled_copy`: `threads` maps a coordinate to a thread, and each thread has a block
/// of elements that `values` numbers. The pattern repeats to cover a larger tile.
struct KILN_API TiledCopy {
  Layout threads, values;

  ThreadValueLayout over(const Shape& tile, Location where = Location::current()) const;
};

/// An MMA atom, by its name in `kiln layout`, repeated over groups of threads.
struct KILN_API TiledMma {
  std::string atom;
  int along_m = 1, along_n = 1;

  /// The layouts of the [M,K] and [K,N] operands, where they are in registers, and of the result.
  ThreadValueLayout a(const Shape& tile, Location where = Location::current()) const;
  ThreadValueLayout b(const Shape& tile, Location where = Location::current()) const;
  ThreadValueLayout c(const Shape& tile, Location where = Location::current()) const;
};

/// The same tile, held as `layout` says. A load or store next to it uses that layout too.
KILN_API Value arrange(const Operand& tile, const ThreadValueLayout& layout);
/// This thread's elements, in the layout's order. It is free if the tile is already held that way.
KILN_API Values fragment(const Operand& tile, const ThreadValueLayout& layout);
/// With the layout that `arrange`, `from_fragment` or an `mma` with a `TiledMma` gave this value.
KILN_API Values fragment(const Operand& tile);
/// The reverse of `fragment`.
KILN_API Value from_fragment(const Values& elements, const ThreadValueLayout& layout,
                             Location where = Location::current());
/// This thread's elements of a tensor that has the layout's shape.
KILN_API std::vector<Tensor> partition(const Tensor& tile, const ThreadValueLayout& layout,
                                       Location where = Location::current());

}  // namespace kiln
