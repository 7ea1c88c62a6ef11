#include <kiln/kiln.h>

using namespace kiln;

Tensor axpy(Tensor x, Tensor y, Scalar<f32> a) {
  require(x.dim(0) == y.dim(0), "x and y differ in length");
  Tensor z = output({x.dim(0)}, x.dtype());
  launch({.grid = cdiv(x.dim(0), 1024)}, [&] {
    const auto mine = [](const Tensor& tensor) { return tensor.tile({1024}, {block()}); };
    store(mine(z), cast(a * load(mine(x)) + load(mine(y)), z.dtype()));
  });
  return z;
}

const Kernel axpy_kernel = define("axpy", axpy, {"x", "y", {"a", 1.0}});
