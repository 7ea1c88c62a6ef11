#include <kiln/kiln.h>

using namespace kiln;

// Where an access depends on `thread()`, each thread makes its own, and the author synchronises.
Tensor reversed(Tensor x, bool mended) {
  require(x.dim(0) == 128, "x must have 128 elements");
  Tensor y = output({x.dim(0)}, x.dtype());
  launch({.warps = 4}, [&] {
    const Tensor passed = shared({128}, x.dtype(), "passed");
    store(passed[thread()], load(x[thread()]));
    if (mended) sync_threads();
    store(y[thread()], load(passed[127 - thread()]));
  });
  return y;
}

const Kernel kernel = define("reversed", reversed, {"x", {"mended", false}});
