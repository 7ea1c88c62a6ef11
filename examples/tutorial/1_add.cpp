#include <kiln/kiln.h>

using namespace kiln;

// This function runs once, on symbolic tensors. Only the body of `launch` runs on the GPU.
Tensor vector_add(Tensor x, Tensor y) {
  require(x.dim(0) == y.dim(0), "x and y differ in length");
  Tensor z = output({x.dim(0)}, x.dtype());
  launch({.grid = cdiv(x.dim(0), 1024)}, [&] {
    // Past the end of a tensor, loads give zeros and stores are dropped.
    const auto mine = [](const Tensor& vector) { return vector.tile({1024}, {block()}); };
    store(mine(z), load(mine(x)) + load(mine(y)));
  });
  return z;
}

const Kernel kernel = define("add", vector_add, {"x", "y"});
