#include <kiln/kiln.h>

using namespace kiln;

Tensor square(Tensor x) {
  const int64_t tile = tunable("tile", {256, 1024, 4096}, 1024), warps = tunable("warps", {4, 8});
  require(tile >= 64 * warps, "a thread needs two elements or more");
  Tensor y = output({x.dim(0)}, x.dtype());
  work(x.dim(0), 2 * cast(x.dim(0), i64) * size_of(x.dtype()));
  launch({.grid = cdiv(x.dim(0), tile), .warps = static_cast<int>(warps)}, [&] {
    const Value v = load(x.tile({tile}, {block()}));
    store(y.tile({tile}, {block()}), v * v);
  });
  return y;
}

const Kernel kernel = define("square", square, {"x"});
