#include <kiln/kernels/library.h>
#include <kiln/kiln.h>
#include <kiln/runtime/array.h>
#include <kiln/runtime/sim/simulator.h>

#include <cstdio>

using namespace kiln;

Tensor square(Tensor x) {
  Tensor y = output({x.dim(0)}, x.dtype());
  launch({.grid = cdiv(x.dim(0), 256)}, [&] {
    const Value v = load(x.tile({256}, {block()}));
    store(y.tile({256}, {block()}), v * v);
  });
  return y;
}

int main() {
  Device& device = has_gpu() ? gpu() : simulator();
  const Array x(device, f32, {3}, {1, 2, 3});
  const Array squares = run(jit(square), device, x)[0];
  const Array sums = run(library_kernel("add"), device, x, squares)[0];
  for (const float value : sums.floats()) std::printf("%g ", value);
  std::puts("");
}
