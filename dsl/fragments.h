#pragma once

#include "core/tensor.h"

// Choosing which thread holds which element of a tile.
namespace kiln {

/// `layout` maps (thread, value) to a column-major index into a tile of `shape`.
struct ThreadValueLayout {
  Shape shape;
  Layout layout;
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
