#include <kiln/runtime/array.h>
#include <kiln/runtime/sim/simulator.h>

#include <cstdio>

#include "1_add.cpp"  // NOLINT(bugprone-suspicious-include)

int main() {
  Device& device = has_gpu() ? gpu() : simulator();
  const Array x(device, f32, {3}, {1, 2, 3}), y(device, f32, {3}, {10, 20, 30}),
      z(device, f32, {3});
  kernel(device, x, y, z);  // The inputs, and then the outputs.
  for (const float sum : z.floats()) std::printf("%g ", sum);
  std::puts("");
}
