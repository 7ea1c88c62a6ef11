// The schedules of examples/cute/ in CuTe C++, for `tools/bench cute`. As is usual in CuTe, they
// check no edges, so each extent must be a multiple of its tile. nvcc builds one with -DTWIN_name.

#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

using namespace cute;

namespace twins {

template <class T>
__host__ __device__ auto row_major(T* data, int rows, int columns) {
  return make_tensor(make_gmem_ptr(data), make_shape(rows, columns), LayoutRight{});
}

template <class Tensor, class Tiler, class Projection>
__device__ auto tile_of(const Tensor& matrix, Tiler tiler, Projection projection) {
  return local_tile(matrix, tiler, make_coord(blockIdx.x, blockIdx.y, _), projection);
}

using OfA = Step<_1, X, _1>;
using OfB = Step<X, _1, _1>;
using OfC = Step<_1, _1, X>;

/// Rounds pairs of neighbours, and stores each pair at once.
template <class Sums, class Destination>
__device__ void store_halves(const Sums& sums, Destination destination) {
  auto halves = make_fragment_like<half_t>(sums);
  CUTE_UNROLL
  for (int i = 0; i < size(sums) / 2; ++i)
    recast<half2>(halves)(i) = __floats2half2_rn(sums(2 * i), sums(2 * i + 1));
  copy(AutoVectorizingCopyWithAssumedAlignment<32>{}, halves, destination);
}

#if defined(TWIN_sgemm)

__global__ __launch_bounds__(256, 2) void sgemm(const float* a, const float* b, float* c, int m,
                                                int n, int k) {
  const Shape<_128, _128, _8> tiler;
  auto gA = tile_of(make_tensor(make_gmem_ptr(a), make_shape(m, k)), tiler, OfA{});
  auto gB = tile_of(make_tensor(make_gmem_ptr(b), make_shape(n, k)), tiler, OfB{});
  auto gC = tile_of(row_major(c, m, n), tiler, OfC{});
  __shared__ alignas(16) float memory[2][128 * 8];
  auto sA = make_tensor(make_smem_ptr(memory[0]), Shape<_128, _8>{});
  auto sB = make_tensor(make_smem_ptr(memory[1]), Shape<_128, _8>{});

  auto fetch = make_tiled_copy(Copy_Atom<UniversalCopy<uint128_t>, float>{},
                               Layout<Shape<_32, _8>>{}, Layout<Shape<_4, _1>>{});
  auto copier = fetch.get_slice(threadIdx.x);
  auto tAgA = copier.partition_S(gA);
  auto tBgB = copier.partition_S(gB);
  auto tAsA = copier.partition_D(sA);
  auto tBsB = copier.partition_D(sB);
  auto tArA = make_fragment_like(tAsA);
  auto tBrB = make_fragment_like(tBsB);

  using InFours = Layout<Shape<_16, _4>, Stride<_4, _1>>;
  auto mma = make_tiled_mma(UniversalFMA<float>{}, Layout<Shape<_16, _16>, Stride<_16, _1>>{},
                            Tile<InFours, InFours>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto tCgC = mine.partition_C(gC);
  auto tCrC = mine.make_fragment_C(tCgC);
  clear(tCrC);

  copy(fetch, tAgA(_, _, _, 0), tArA);
  copy(fetch, tBgB(_, _, _, 0), tBrB);
  const int tiles = size<3>(tAgA);
  CUTE_NO_UNROLL
  for (int tile = 0; tile < tiles; ++tile) {
    __syncthreads();
    copy(fetch, tArA, tAsA);
    copy(fetch, tBrB, tBsB);
    __syncthreads();
    const int next = tile + 1 < tiles ? tile + 1 : tile;
    copy(fetch, tAgA(_, _, _, next), tArA);
    copy(fetch, tBgB(_, _, _, next), tBrB);
    gemm(mma, mine.partition_A(sA), mine.partition_B(sB), tCrC);
  }
  copy(AutoVectorizingCopy{}, tCrC, tCgC);
}

void start(void* a, void* b, void* c, int m, int n, int k, cudaStream_t stream) {
  sgemm<<<dim3(m / 128, n / 128), 256, 0, stream>>>(static_cast<float*>(a), static_cast<float*>(b),
                                                    static_cast<float*>(c), m, n, k);
}

#elif defined(TWIN_hgemm)

constexpr int stages = 3;
using Ring = decltype(tile_to_shape(
    composition(Swizzle<3, 3, 3>{}, Layout<Shape<_8, _64>, Stride<_64, _1>>{}),
    Shape<_128, _64, Int<stages>>{}));

__global__ __launch_bounds__(128) void hgemm(const half_t* a, const half_t* b, half_t* c, int m,
                                             int n, int k) {
  const Shape<_128, _128, _64> tiler;
  auto gA = tile_of(row_major(a, m, k), tiler, OfA{});
  auto gB = tile_of(row_major(b, n, k), tiler, OfB{});
  auto gC = tile_of(row_major(c, m, n), tiler, OfC{});
  extern __shared__ __align__(1024) half_t memory[];
  auto sA = make_tensor(make_smem_ptr(memory), Ring{});
  auto sB = make_tensor(make_smem_ptr(memory + cosize_v<Ring>), Ring{});

  auto fetch = make_tiled_copy(Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>, half_t>{},
                               Layout<Shape<_16, _8>, Stride<_8, _1>>{}, Layout<Shape<_1, _8>>{});
  auto copier = fetch.get_slice(threadIdx.x);
  auto tAgA = copier.partition_S(gA);
  auto tBgB = copier.partition_S(gB);
  auto tAsA = copier.partition_D(sA);
  auto tBsB = copier.partition_D(sB);
  const int tiles = size<3>(tAgA);
  const auto start_copies = [&](int tile, int stage) {
    tile = tile < tiles ? tile : tiles - 1;
    copy(fetch, tAgA(_, _, _, tile), tAsA(_, _, _, stage));
    copy(fetch, tBgB(_, _, _, tile), tBsB(_, _, _, stage));
    cp_async_fence();
  };
  CUTE_UNROLL
  for (int stage = 0; stage < stages - 1; ++stage) start_copies(stage, stage);

  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_2, _2>>{},
                            Tile<_32, _32, _16>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto tCrA = mine.partition_fragment_A(sA(_, _, 0));
  auto tCrB = mine.partition_fragment_B(sB(_, _, 0));
  auto tCgC = mine.partition_C(gC);
  auto tCrC = mine.make_fragment_C(tCgC);
  clear(tCrC);

  const Copy_Atom<SM75_U32x4_LDSM_N, half_t> ldmatrix;
  auto load_a = make_tiled_copy_A(ldmatrix, mma).get_slice(threadIdx.x);
  auto load_b = make_tiled_copy_B(ldmatrix, mma).get_slice(threadIdx.x);
  auto tXsA = load_a.partition_S(sA);
  auto tXsB = load_b.partition_S(sB);
  auto tXrA = load_a.retile_D(tCrA);
  auto tXrB = load_b.retile_D(tCrB);
  const auto load_fragments = [&](int step, int stage) {
    if (step == 0) {
      cp_async_wait<stages - 2>();
      __syncthreads();
    }
    copy(ldmatrix, tXsA(_, _, step, stage), tXrA(_, _, step));
    copy(ldmatrix, tXsB(_, _, step, stage), tXrB(_, _, step));
  };
  load_fragments(0, 0);

  constexpr int steps = 4;
  int read = 0, write = stages - 1;
  CUTE_NO_UNROLL
  for (int tile = 0; tile < tiles; ++tile) {
    CUTE_UNROLL
    for (int step = 0; step < steps; ++step) {
      if (step == steps - 1) {
        write = read;
        read = read == stages - 1 ? 0 : read + 1;
      }
      load_fragments((step + 1) % steps, read);
      if (step == 0) start_copies(tile + stages - 1, write);
      gemm(mma, tCrA(_, _, step), tCrB(_, _, step), tCrC);
    }
  }
  cp_async_wait<0>();
  store_halves(tCrC, tCgC);
}

void start(void* a, void* b, void* c, int m, int n, int k, cudaStream_t stream) {
  constexpr int bytes = 2 * cosize_v<Ring> * sizeof(half_t);
  cudaFuncSetAttribute(hgemm, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  hgemm<<<dim3(m / 128, n / 128), 128, bytes, stream>>>(
      static_cast<half_t*>(a), static_cast<half_t*>(b), static_cast<half_t*>(c), m, n, k);
}

#elif defined(TWIN_hopper)

constexpr int stages = 4;
template <int rows>
using Ring = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{},
                                    Shape<Int<rows>, _64, Int<stages>>{}));

struct Storage {
  alignas(1024) half_t a[cosize_v<Ring<128>>];
  alignas(1024) half_t b[cosize_v<Ring<256>>];
  cutlass::arch::ClusterTransactionBarrier full[stages];
  cutlass::arch::ClusterBarrier empty[stages];
};

template <class TmaA, class TmaB>
__global__ __launch_bounds__(256) void hopper(const __grid_constant__ TmaA tma_a,
                                              const __grid_constant__ TmaB tma_b, half_t* c, int m,
                                              int n, int k) {
  const Shape<_128, _256, _64> tiler;
  auto gA = tile_of(tma_a.get_tma_tensor(make_shape(m, k)), tiler, OfA{});
  auto gB = tile_of(tma_b.get_tma_tensor(make_shape(n, k)), tiler, OfB{});
  auto gC = tile_of(row_major(c, m, n), tiler, OfC{});
  extern __shared__ __align__(1024) char memory[];
  Storage& storage = *reinterpret_cast<Storage*>(memory);
  auto sA = make_tensor(make_smem_ptr(storage.a), Ring<128>{});
  auto sB = make_tensor(make_smem_ptr(storage.b), Ring<256>{});
  auto of_a =
      tma_partition(tma_a, _0{}, Layout<_1>{}, group_modes<0, 2>(sA), group_modes<0, 2>(gA));
  auto of_b =
      tma_partition(tma_b, _0{}, Layout<_1>{}, group_modes<0, 2>(sB), group_modes<0, 2>(gB));
  if (threadIdx.x < stages) {
    storage.full[threadIdx.x].init(1);
    storage.empty[threadIdx.x].init(8);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  const int tiles = size<2>(gA);
  const auto start_copies = [&](int tile) {
    if (threadIdx.x != 0 || tile >= tiles) return;
    const int stage = tile % stages;
    storage.empty[stage].wait((tile / stages + 1) & 1);
    storage.full[stage].arrive_and_expect_tx((128 + 256) * 64 * sizeof(half_t));
    uint64_t& barrier = reinterpret_cast<uint64_t&>(storage.full[stage]);
    copy(tma_a.with(barrier), get<0>(of_a)(_, tile), get<1>(of_a)(_, stage));
    copy(tma_b.with(barrier), get<0>(of_b)(_, tile), get<1>(of_b)(_, stage));
  };
  CUTE_UNROLL
  for (int tile = 0; tile < stages - 1; ++tile) start_copies(tile);

  auto mma = make_tiled_mma(SM90_64x256x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::K>{},
                            Layout<Shape<_2, _1>>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto tCrA = mine.partition_fragment_A(sA);
  auto tCrB = mine.partition_fragment_B(sB);
  auto tCgC = mine.partition_C(gC);
  auto tCrC = mine.make_fragment_C(tCgC);
  clear(tCrC);
  warpgroup_fence_operand(tCrC);
  CUTE_NO_UNROLL
  for (int tile = 0; tile < tiles; ++tile) {
    const int stage = tile % stages;
    storage.full[stage].wait(tile / stages & 1);
    warpgroup_arrive();
    gemm(mma, tCrA(_, _, _, stage), tCrB(_, _, _, stage), tCrC);
    warpgroup_commit_batch();
    warpgroup_wait<1>();
    if (tile > 0 && threadIdx.x % 32 == 0) storage.empty[(tile - 1) % stages].arrive();
    start_copies(tile + stages - 1);
  }
  warpgroup_wait<0>();
  warpgroup_fence_operand(tCrC);
  store_halves(tCrC, tCgC);
}

void start(void* a, void* b, void* c, int m, int n, int k, cudaStream_t stream) {
  auto tma_a = make_tma_atom(SM90_TMA_LOAD{}, row_major(static_cast<half_t*>(a), m, k),
                             Ring<128>{}(_, _, 0), Shape<_128, _64>{});
  auto tma_b = make_tma_atom(SM90_TMA_LOAD{}, row_major(static_cast<half_t*>(b), n, k),
                             Ring<256>{}(_, _, 0), Shape<_256, _64>{});
  const auto kernel = hopper<decltype(tma_a), decltype(tma_b)>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Storage));
  kernel<<<dim3(m / 128, n / 256), 256, sizeof(Storage), stream>>>(
      tma_a, tma_b, static_cast<half_t*>(c), m, n, k);
}

#endif

}  // namespace twins

extern "C" int multiply(void* a, void* b, void* c, int m, int n, int k, void* stream) {
  twins::start(a, b, c, m, n, k, static_cast<cudaStream_t>(stream));
  return cudaGetLastError();
}
