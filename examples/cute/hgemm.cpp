#include <kiln/kiln.h>

using namespace kiln;

// c = a b^T for f16 a (M,K) and b (N,K), as on Ampere: cp.async fills a ring of stages, and
// ldmatrix fetches each step's fragments while the tensor cores work on those before.
Tensor hgemm(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(1), "the inner extents differ");
  Tensor c = output({a.dim(0), b.dim(0)}, f16);
  constexpr int stages = 3;
  const Layout ring = tile_to_shape(swizzle_atom(128, f16), {128, 64, stages});
  const TiledCopy fetch = make_tiled_copy(CopyAtom("SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>", f16),
                                          Layout::row_major({16, 8}), make_layout({1, 8}));
  const TiledMma mma =
      make_tiled_mma("SM80_16x8x16_F32F16F16F32_TN", make_layout({2, 2}), {32, 32, 16});
  const CopyAtom ldmatrix("SM75_U32x4_LDSM_N", f16);
  const IntTuple tiler{128, 128, 64};

  launch({.grid = {cdiv(c.dim(0), 128), cdiv(c.dim(1), 128)}, .warps = 4}, [&] {
    const IntTuple place{block(0), block(1), _};
    const Tensor gA = local_tile(a, tiler, place, {1, _, 1});  // (128,64,k)
    const Tensor gB = local_tile(b, tiler, place, {_, 1, 1});  // (128,64,k)
    const Tensor gC = local_tile(c, tiler, place, {1, 1, _});  // (128,128)
    const Tensor sA = shared(ring, f16), sB = shared(ring, f16);

    const ThrCopy copier = fetch.get_slice(thread());
    const Tensor tAgA = copier.partition_S(gA), tAsA = copier.partition_D(sA);
    const Tensor tBgB = copier.partition_S(gB), tBsB = copier.partition_D(sB);
    const auto start_copies = [&](const Value& tile, const Value& stage) {
      copy(fetch, tAgA(_, _, _, tile), tAsA(_, _, _, stage));
      copy(fetch, tBgB(_, _, _, tile), tBsB(_, _, _, stage));
      cp_async_commit();
    };
    for (int stage = 0; stage < stages - 1; ++stage) start_copies(stage, stage);

    const ThrMma mine = mma.get_slice(thread());
    const Tensor tCrA = mine.partition_fragment_A(sA(_, _, 0));
    const Tensor tCrB = mine.partition_fragment_B(sB(_, _, 0));
    const Tensor tCgC = mine.partition_C(gC), tCrC = mine.make_fragment_C(tCgC);

    const ThrCopy load_a = make_tiled_copy_A(ldmatrix, mma).get_slice(thread());
    const ThrCopy load_b = make_tiled_copy_B(ldmatrix, mma).get_slice(thread());
    const Tensor tXsA = load_a.partition_S(sA), tXrA = load_a.retile_D(tCrA);
    const Tensor tXsB = load_b.partition_S(sB), tXrB = load_b.retile_D(tCrB);
    const auto load_fragments = [&](int step, const Value& stage) {
      if (step == 0) {
        cp_async_wait(stages - 2);
        sync_threads();
      }
      copy(ldmatrix, tXsA(_, _, step, stage), tXrA(_, _, step));
      copy(ldmatrix, tXsB(_, _, step, stage), tXrB(_, _, step));
    };
    load_fragments(0, 0);

    const int steps = size<2>(tCrA);
    Var read = 0, write = stages - 1;
    for (const Value tile : range(size<3>(tAgA))) {
      for (int step = 0; step < steps; ++step) {
        if (step == steps - 1) {
          write = read;
          read = where(read == stages - 1, 0, read + 1);
        }
        load_fragments((step + 1) % steps, read);
        if (step == 0)
          start_copies(tile + stages - 1, write);  // Past the edge, these read nothing.
        gemm(mma, tCrA(_, _, step), tCrB(_, _, step), tCrC);
      }
    }
    cp_async_wait(0);
    store(tCgC, cast(load(tCrC), f16));
  });
  return c;
}

const Kernel kernel = define("hgemm", hgemm, {"a", "b"});
