#include <kiln/kiln.h>

using namespace kiln;

// C++ is the metalanguage: calling a function while tracing puts its operations in the kernel.
using Finish = std::function<Value(const Value& acc, const Value& column_tile)>;

Tensor product(const Tensor& a, const Tensor& b, const Finish& epilogue) {
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  launch({.grid = {cdiv(c.dim(0), 128), cdiv(c.dim(1), 128)}}, [&] {
    const Value i = block(0), j = block(1);
    Var acc = zeros({128, 128}, f32);
    for (const Value k : range(cdiv(a.dim(1), 64)))
      acc = mma(load(a.tile({128, 64}, {i, k})), load(b.tile({64, 128}, {k, j})), acc);
    store(c.tile({128, 128}, {i, j}), cast(epilogue(acc, j), c.dtype()));
  });
  return c;
}

// A bool is a constant: each value is compiled apart, and the `if` costs nothing on the GPU.
Tensor dense(Tensor x, Tensor weight, Tensor bias, bool relu) {
  require(bias.dim(0) == weight.dim(1), "bias needs an element for each column");
  return product(x, weight, [&](const Value& acc, const Value& j) {
    Value y = acc + load(bias.tile({128}, {j}));
    if (relu) y = maximum(y, 0);
    return y;
  });
}

const Kernel kernel = define("dense", dense, {"x", "weight", "bias", {"relu", false}});
