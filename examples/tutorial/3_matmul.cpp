#include <kiln/kiln.h>

using namespace kiln;

Tensor matmul(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  launch({.grid = {cdiv(c.dim(0), 128), cdiv(c.dim(1), 128)}}, [&] {
    const Value i = block(0), j = block(1);
    // `range` is a loop on the GPU, and a `Var` is what such a loop may assign.
    Var acc = zeros({128, 128}, f32);
    for (const Value k : range(cdiv(a.dim(1), 64)))
      acc = mma(load(a.tile({128, 64}, {i, k})), load(b.tile({64, 128}, {k, j})), acc);
    store(c.tile({128, 128}, {i, j}), cast(acc, c.dtype()));
  });
  return c;
}

const Kernel kernel = define("matmul", matmul, {"a", "b"});
