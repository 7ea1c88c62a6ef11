#include <kiln/kiln.h>

using namespace kiln;

// Warps write rows of shared memory and read its columns. The swizzle XORs the row into the column,
// so that 32-bit elements of one column lie in 32 different banks.
Tensor transposed(Tensor x) {
  Tensor y = output({x.dim(1), x.dim(0)}, x.dtype());
  const Layout square = composition(Swizzle(5, 0, 5), Layout::row_major({32, 32}));
  const Layout threads = Layout::row_major({4, 32});
  launch({.grid = {cdiv(x.dim(0), 32), cdiv(x.dim(1), 32)}, .warps = 4}, [&] {
    const Tensor gX = local_tile(x, {32, 32}, {block(0), block(1)});
    const Tensor gY = local_tile(y, {32, 32}, {block(1), block(0)});
    const Tensor sX = shared(square, x.dtype());
    const Tensor sY = make_tensor(sX.data(), select<1, 0>(square));

    copy(local_partition(gX, threads, thread()), local_partition(sX, threads, thread()));
    sync_threads();
    copy(local_partition(sY, threads, thread()), local_partition(gY, threads, thread()));
  });
  return y;
}

const Kernel kernel = define("transposed", transposed, {"x"});
