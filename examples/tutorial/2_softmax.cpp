#include <kiln/kiln.h>

using namespace kiln;

Tensor softmax(Tensor x) {
  require(x.dim(1) <= 8192, "a row must fit in one tile");
  // A tile's extents are C++ numbers. This one covers the row; other lengths get other variants.
  const int64_t width = choose_extent(x.dim(1), 8192);
  Tensor y = output(x.shape(), x.dtype());
  launch({.grid = x.dim(0)}, [&] {
    // Padding is an element like any other, so it must be one that changes nothing.
    const Value row = cast(load(x.tile({width}, {block(), 0}), {.padding = -infinity}), f32);
    const Value powers = exp(row - max(row));
    store(y.tile({width}, {block(), 0}), cast(powers / sum(powers), y.dtype()));
  });
  return y;
}

const Kernel kernel = define("softmax", softmax, {"x"});
