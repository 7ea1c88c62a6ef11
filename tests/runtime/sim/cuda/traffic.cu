// Kernels whose memory traffic test_counts.py knows. `in` and `out` are 64 by 64.
#include <cstdint>

#define KERNEL(name) \
  extern "C" __global__ void name(const int* __restrict__ in, int* __restrict__ out)

KERNEL(wide_copy) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  reinterpret_cast<int4*>(out)[i] = reinterpret_cast<const int4*>(in)[i];
}

KERNEL(scattered_transpose) {
  for (int i = blockIdx.x * 256 + threadIdx.x; i < 4096; i += 1024)
    out[i % 64 * 64 + i / 64] = in[i];
}

template <int pitch>
__device__ void transpose_tile(const int* in, int* out) {
  __shared__ int tile[32][pitch];
  const int x = threadIdx.x % 32, row = blockIdx.x / 2 * 32, column = blockIdx.x % 2 * 32;
  for (int y = threadIdx.x / 32; y < 32; y += 8) tile[y][x] = in[(row + y) * 64 + column + x];
  __syncthreads();
  for (int y = threadIdx.x / 32; y < 32; y += 8) out[(column + y) * 64 + row + x] = tile[x][y];
}
KERNEL(conflicted_transpose) { transpose_tile<32>(in, out); }
KERNEL(padded_transpose) { transpose_tile<33>(in, out); }

// Shared accesses of 16 and 8 bytes with gaps between them, and a broadcast; a misaligned read.
KERNEL(wide_strides) {
  __shared__ int4 quads[512];
  const int t = threadIdx.x, value = in[blockIdx.x * 256 + t + 1];
  quads[2 * t] = make_int4(value, t, 2, 3);
  quads[2 * t + 1] = make_int4(t, value, 4, 5);
  __syncthreads();
  const int2 pair = reinterpret_cast<const int2*>(quads)[4 * t];
  const int4 common = quads[t / 32];
  out[blockIdx.x * 256 + t] = pair.x * pair.y + common.x * common.y + common.z * common.w;
}
