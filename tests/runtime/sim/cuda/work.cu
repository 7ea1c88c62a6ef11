// Kernels for test_cost.py, whose work grows with the grid. A block of 256 takes 4096 elements.
#define KERNEL(name) extern "C" __global__ void name(const float* in, float* out, int* state)

KERNEL(copy) {
  for (int i = threadIdx.x; i < 4096; i += 256)
    out[blockIdx.x * 4096 + i] = in[blockIdx.x * 4096 + i];
}

KERNEL(shared_product) {
  __shared__ float tile[64][65];
  for (int i = threadIdx.x; i < 4096; i += 256) tile[i / 64][i % 64] = in[blockIdx.x * 4096 + i];
  __syncthreads();
  for (int i = threadIdx.x; i < 4096; i += 256) {
    float sum = 0;
    for (int k = 0; k < 8; ++k) sum += tile[i / 64][k] * tile[i % 64][k];
    out[blockIdx.x * 4096 + i] = sum;
  }
}

KERNEL(histogram) {
  __shared__ int bins[256];
  bins[threadIdx.x] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < 4096; i += 256)
    atomicAdd(&bins[static_cast<int>(in[blockIdx.x * 4096 + i])], 1);
  __syncthreads();
  atomicAdd(&state[threadIdx.x], bins[threadIdx.x]);
}

// Each block learns all that the one before it knew.
KERNEL(chain) {
  __shared__ int turn;
  if (threadIdx.x == 0) {
    turn = atomicAdd(&state[0], 1);
    while (atomicAdd(&state[1], 0) != turn) continue;
    __threadfence();
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 4096; i += 256) out[i] += in[turn * 4096 + i];
  __syncthreads();
  if (threadIdx.x == 0) __threadfence(), atomicAdd(&state[1], 1);
}
