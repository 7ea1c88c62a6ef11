// Defines a matmul, compiles it, runs it on the GPU or else on the simulator, and checks it.

#include <kiln/kiln.h>
#include <kiln/runtime/array.h>
#include <kiln/runtime/sim/simulator.h>

#include <cmath>
#include <cstdio>
#include <random>

using namespace kiln;

Tensor matmul(Tensor a, Tensor b, Tiling t) {
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  launch({.grid = {cdiv(c.dim(0), t.m), cdiv(c.dim(1), t.n)}}, [&] {
    Var acc = zeros({t.m, t.n}, f32);
    for (Value k : range(cdiv(a.dim(1), t.k)))
      acc = mma(a.tile({t.m, t.k}, {block(0), k}), b.tile({t.k, t.n}, {k, block(1)}), acc);
    store(c.tile({t.m, t.n}, {block(0), block(1)}), cast(acc, c.dtype()));
  });
  return c;
}

Array random_matrix(Device& device, int64_t rows, int64_t columns) {
  std::mt19937 engine(rows);
  std::normal_distribution<float> normal;
  std::vector<float> values(rows * columns);
  for (float& value : values) value = normal(engine);
  return {device, bf16, {rows, columns}, values};
}

int main() try {
  constexpr int64_t m = 300, n = 264, k = 200;
  Device& device = has_gpu() ? gpu() : simulator();
  const Array a = random_matrix(device, m, k), b = random_matrix(device, k, n),
              c(device, bf16, {m, n});

  const Kernel kernel = jit(matmul, Tiling{128, 128, 64});
  kernel(device, a, b, c);

  const std::vector<double> left = a.doubles(), right = b.doubles(), result = c.doubles();
  int64_t wrong = 0;
  for (int64_t i = 0; i < m * n; ++i) {
    double exact = 0;
    for (int64_t step = 0; step < k; ++step)
      exact += left[i / n * k + step] * right[step * n + i % n];
    // bf16 keeps 8 bits.
    wrong += std::abs(result[i] - exact) <= std::abs(exact) / 256 + 1e-3 ? 0 : 1;
  }
  std::printf("bf16[%ld,%ld] x bf16[%ld,%ld] on %s: %ld of %ld elements are right\n", m, k, k, n,
              device.name().c_str(), m * n - wrong, m * n);
  return wrong == 0 ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
