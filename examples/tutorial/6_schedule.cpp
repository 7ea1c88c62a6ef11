#include <kiln/kiln.h>

using namespace kiln;

// The third step's kernel, with a schedule like the compiler's written out.
Tensor matmul(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  const Value rows = cdiv(c.dim(0), 128), columns = cdiv(c.dim(1), 128), steps = cdiv(a.dim(1), 64);
  // As many blocks as the GPU holds at once, each of which takes many tiles.
  launch({.grid = resident_blocks()}, [&] {
    const Pipeline operands =
        pipeline(4, {shared({128, 64}, a.dtype()), shared({64, 128}, b.dtype())});
    role({.warps = 8, .name = "consumer"}, [&] {
      for (const auto [i, j] : my_tiles(rows, columns)) {
        Var acc = zeros({128, 128}, f32);
        for ([[maybe_unused]] const Value k : range(steps)) {
          const Stage stage = operands.consume();
          acc = mma_async(stage[0], stage[1], acc);
          stage.release_after(acc);
        }
        store(c.tile({128, 128}, {i, j}), cast(wait(acc), c.dtype()));
      }
    });
    role({.warps = 4, .name = "producer"}, [&] {
      for (const auto [i, j] : my_tiles(rows, columns)) {
        for (const Value k : range(steps)) {
          const Stage stage = operands.produce();
          copy(a.tile({128, 64}, {i, k}), stage[0]);
          copy(b.tile({64, 128}, {k, j}), stage[1]);
        }
      }
    });
  });
  return c;
}

const Kernel kernel = define("matmul", matmul, {"a", "b"});
