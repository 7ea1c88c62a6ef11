#include <kiln/kiln.h>

using namespace kiln;

// Each thread adds a 4x4 block, whose rows it moves in one access each.
Tensor vector_add(Tensor x, Tensor y) {
  require(x.dim(0) == y.dim(0) && x.dim(1) == y.dim(1), "the shapes differ");
  Tensor z = output(x.shape(), x.dtype());
  const TiledCopy tiled =
      make_tiled_copy(CopyAtom(), Layout::row_major({4, 32}), Layout::row_major({4, 4}));
  launch({.grid = {cdiv(x.dim(1), 128), cdiv(x.dim(0), 16)}, .warps = 4}, [&] {
    const ThrCopy mine = tiled.get_slice(thread());
    const auto share_of = [&](const Tensor& matrix) {
      return mine.partition_S(local_tile(matrix, {16, 128}, {block(1), block(0)}));
    };
    store(share_of(z), load(share_of(x)) + load(share_of(y)));
  });
  return z;
}

const Kernel kernel = define("vector_add", vector_add, {"x", "y"});
