/* Usage: app BUNDLE, for a bundle from
 *   kiln compile axpy f32[3] f32[3] --load ../python/kernels.cpp --emit bundle -o BUNDLE */
#include <kiln/runtime/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(kiln_status status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_last_error());
  exit(status);
}

static kiln_argument vector(kiln_device* device, const float* values, int64_t count) {
  kiln_argument argument = {.kind = KILN_TENSOR};
  void* memory = NULL;
  check(kiln_allocate(device, count * sizeof(float), &memory));
  check(kiln_upload(device, memory, values, count * sizeof(float)));
  check(kiln_row_major(memory, KILN_F32, 1, &count, &argument.tensor));
  return argument;
}

int main(int argc, char** argv) {
  kiln_module* module = NULL;
  const kiln_kernel* axpy = NULL;
  check(kiln_read_bundle(argc > 1 ? argv[1] : "axpy.kiln", &module));
  check(kiln_find_kernel(module, "axpy", &axpy));
  kiln_device* device = NULL;
  if (kiln_gpu(0, &device) != KILN_OK) device = kiln_simulator();

  float x[] = {0, 1, 2}, y[] = {1, 1, 1}, z[] = {0, 0, 0};
  const kiln_argument arguments[] = {vector(device, x, 3),
                                     vector(device, y, 3),
                                     vector(device, z, 3),
                                     {.name = "a", .kind = KILN_REAL, .real = 2}};
  check(kiln_launch(axpy, device, NULL, arguments, 4, NULL, 0));
  check(kiln_download(device, z, arguments[2].tensor.data, sizeof z));
  printf("%g %g %g\n", z[0], z[1], z[2]);

  for (int i = 0; i < 3; ++i) kiln_release(device, arguments[i].tensor.data);
  kiln_free_module(module);
  return 0;
}
