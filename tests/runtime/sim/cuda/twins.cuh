#pragma once

// Each kernel is a template on a fault. It is compiled as written, and once with each fault
// planted. A comment "finds: NAME" marks its line, or else the next, as one that the report has to
// name. `in` holds 64 rows of 64 numbers from 0 to 7, and `out` starts as zeros.

struct alignas(64) TensorMap {
  unsigned char bytes[128];
};

#define KERNEL(name)     \
  template <Fault fault> \
  __device__ __forceinline__ void name##_body(const int* in, int* out, const TensorMap* map)

#define ENTRY(entry, name, planted, ...)                                                \
  extern "C" __global__ void __VA_ARGS__ entry(const int* in, int* out,                 \
                                               const __grid_constant__ TensorMap map) { \
    name##_body<Fault::planted>(in, out, &map);                                         \
  }
#define RIGHT(name, ...) ENTRY(name, name, none, __VA_ARGS__)
#define PLANT(name, planted, ...) ENTRY(with_##planted, name, planted, __VA_ARGS__)
