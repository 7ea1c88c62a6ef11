#include <kiln/kiln.h>

using namespace kiln;

// c = a b^T for f16 a (M,K) and b (N,K), as on Hopper: TMA fills a ring of stages, and two
// warpgroups multiply from it, with one wgmma always in flight.
Tensor hopper_gemm(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(1), "the inner extents differ");
  Tensor c = output({a.dim(0), b.dim(0)}, f16);
  constexpr int stages = 4;
  const CopyAtom tma("SM90_TMA_LOAD", f16);
  const TiledMma mma = make_tiled_mma("SM90_64x256x16_F32F16F16_SS", make_layout({2, 1}));
  const IntTuple tiler{128, 256, 64};

  launch({.grid = {cdiv(c.dim(0), 128), cdiv(c.dim(1), 256)}, .warps = 8}, [&] {
    const IntTuple place{block(0), block(1), _};
    const Tensor gA = local_tile(a, tiler, place, {1, _, 1});  // (128,64,k)
    const Tensor gB = local_tile(b, tiler, place, {_, 1, 1});  // (256,64,k)
    const Tensor gC = local_tile(c, tiler, place, {1, 1, _});  // (128,256)
    const Tensor sA = shared(tile_to_shape(swizzle_atom(128, f16), {128, 64, stages}), f16);
    const Tensor sB = shared(tile_to_shape(swizzle_atom(128, f16), {256, 64, stages}), f16);
    const Barriers full(stages, 2), empty(stages, 8);  // An arrival for each copy, and each warp.
    const Value tiles = size<2>(gA);
    const auto start_copies = [&](const Value& tile) {
      for (auto _ : when(thread() == 0 && tile < tiles)) {
        const Value stage = tile % stages;
        empty[stage].wait(tile / stages + 1);
        copy(tma.with(full[stage]), gA(_, _, tile), sA(_, _, stage));
        copy(tma.with(full[stage]), gB(_, _, tile), sB(_, _, stage));
      }
    };
    for (int tile = 0; tile < stages - 1; ++tile) start_copies(tile);

    const ThrMma mine = mma.get_slice(thread());
    const Tensor tCrA = mine.partition_fragment_A(sA), tCrB = mine.partition_fragment_B(sB);
    const Tensor tCgC = mine.partition_C(gC), tCrC = mine.make_fragment_C(tCgC);
    for (const Value tile : range(tiles)) {
      const Value stage = tile % stages;
      full[stage].wait(tile / stages);
      gemm(mma, tCrA(_, _, _, stage), tCrB(_, _, _, stage), tCrC);
      after(load(tCrC), [&] { empty[stage].arrive(); });  // That is, one iteration later.
      start_copies(tile + stages - 1);
    }
    wait(tCrC);
    store(tCgC, cast(load(tCrC), f16));
  });
  return c;
}

const Kernel kernel = define("hopper_gemm", hopper_gemm, {"a", "b"});
