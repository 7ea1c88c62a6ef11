#include <kiln/kiln.h>

using namespace kiln;

// c = a b^T for f16 a (M,K) and b (N,K), as on Blackwell: tcgen05 sums in tensor memory. A whole
// block is one "thread" of that atom.
Tensor blackwell_gemm(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(1), "the inner extents differ");
  require(a.dim(1) > 0, "there is nothing to sum");
  Tensor c = output({a.dim(0), b.dim(0)}, f16);
  const CopyAtom tma("SM90_TMA_LOAD", f16);
  const TiledMma mma = make_tiled_mma("SM100_MMA_F16BF16_SS<f16,f16,f32,128,128>");
  const IntTuple tiler{128, 128, 64};

  launch({.grid = {cdiv(c.dim(0), 128), cdiv(c.dim(1), 128)}, .warps = 4}, [&] {
    const IntTuple place{block(0), block(1), _};
    const Tensor gA = local_tile(a, tiler, place, {1, _, 1});  // (128,64,k)
    const Tensor gB = local_tile(b, tiler, place, {_, 1, 1});  // (128,64,k)
    const Tensor gC = local_tile(c, tiler, place, {1, 1, _});  // (128,128)
    const Layout operand = tile_to_shape(swizzle_atom(128, f16), {128, 64});
    const Tensor sA = shared(operand, f16), sB = shared(operand, f16);
    const Barriers loaded(1, 2), multiplied(1, 1);

    const ThrMma ours = mma.get_slice(0);
    const Tensor tCrA = ours.partition_fragment_A(sA), tCrB = ours.partition_fragment_B(sB);
    const Tensor tCgC = ours.partition_C(gC), tCtC = ours.make_fragment_C(tCgC);
    for (const Value tile : range(size<2>(gA))) {
      copy(tma.with(loaded[0]), gA(_, _, tile), sA);
      copy(tma.with(loaded[0]), gB(_, _, tile), sB);
      loaded[0].wait(tile);
      gemm(mma, tCrA, tCrB, tCtC, {.accumulate = tile > 0});
      arrive_after_products(multiplied[0]);
      multiplied[0].wait(tile);
    }

    const TiledCopy unload = make_tmem_copy(CopyAtom("SM100_TMEM_LOAD_32dp32b32x", f32), tCtC);
    const ThrCopy mine = unload.get_slice(thread());
    const Tensor tDgC = mine.partition_D(tCgC), tDrC = make_fragment_like(tDgC, f32);
    copy(unload, mine.partition_S(tCtC), tDrC);
    axpby(1, tDrC, 0, tDgC);
  });
  return c;
}

const Kernel kernel = define("blackwell_gemm", blackwell_gemm, {"a", "b"});
