#include <kiln/runtime/array.h>
#include <kiln/runtime/sim/simulator.h>

#include <cstdio>

#include "my_kernels.h"

int main() {
  kiln::Device& device = kiln::has_gpu() ? kiln::gpu() : kiln::simulator();
  const kiln::Array x(device, kiln::f32, {3}, {0, 1, 2}), y(device, kiln::f32, {3}, {1, 1, 1});
  const kiln::Array z(device, kiln::f32, {3});
  my_kernels::axpy(device, x, y, z, 2.0F);
  for (const float value : z.floats()) std::printf("%g ", value);
  std::puts("");
}
