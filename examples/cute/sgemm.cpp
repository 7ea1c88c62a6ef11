#include <kiln/kiln.h>

using namespace kiln;

// c = a b^T in f32 without tensor cores, for a (M,K) and b (N,K). It is fastest if M and N have
// stride 1. Each thread sums 8x8 results, and holds the next operands in registers meanwhile.
Tensor sgemm(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(1), "the inner extents differ");
  Tensor c = output({a.dim(0), b.dim(0)}, f32);
  const TiledCopy fetch = make_tiled_copy(CopyAtom("UniversalCopy<uint128_t>", f32),
                                          make_layout({32, 8}), make_layout({4, 1}));
  // A thread's rows and columns come in runs of four, which one shared load gives.
  const Layout in_fours({16, 4}, {4, 1});
  const TiledMma mma =
      make_tiled_mma("UniversalFMA<f32>", Layout::row_major({16, 16}), {in_fours, in_fours});
  const IntTuple tiler{128, 128, 8};

  launch({.grid = {cdiv(c.dim(0), 128), cdiv(c.dim(1), 128)}, .warps = 8, .occupancy = 2}, [&] {
    const IntTuple place{block(0), block(1), _};
    const Tensor gA = local_tile(a, tiler, place, {1, _, 1});  // (128,8,k)
    const Tensor gB = local_tile(b, tiler, place, {_, 1, 1});  // (128,8,k)
    const Tensor gC = local_tile(c, tiler, place, {1, 1, _});  // (128,128)
    const Tensor sA = shared(make_layout({128, 8}), f32), sB = shared(make_layout({128, 8}), f32);

    const ThrCopy copier = fetch.get_slice(thread());
    const Tensor tAgA = copier.partition_S(gA), tAsA = copier.partition_D(sA);
    const Tensor tBgB = copier.partition_S(gB), tBsB = copier.partition_D(sB);
    const Tensor tArA = make_fragment_like(tAsA), tBrB = make_fragment_like(tBsB);

    const ThrMma mine = mma.get_slice(thread());
    const Tensor tCsA = mine.partition_A(sA), tCsB = mine.partition_B(sB);
    const Tensor tCgC = mine.partition_C(gC), tCrC = mine.make_fragment_C(tCgC);

    copy(fetch, tAgA(_, _, _, 0), tArA);
    copy(fetch, tBgB(_, _, _, 0), tBrB);
    for (const Value k : range(size<3>(tAgA))) {
      sync_threads();
      copy(fetch, tArA, tAsA);
      copy(fetch, tBrB, tBsB);
      sync_threads();
      copy(fetch, tAgA(_, _, _, k + 1), tArA);  // Past the edge, this reads nothing.
      copy(fetch, tBgB(_, _, _, k + 1), tBrB);
      gemm(mma, tCsA, tCsB, tCrC);
    }
    copy(tCrC, tCgC);
  });
  return c;
}

const Kernel kernel = define("sgemm", sgemm, {"a", "b"});
