#include "kiln/kernels/families.h"
#include "kiln/kiln.h"

namespace kiln::kernels {
namespace {

Tensor matmul_plain(Tensor a, Tensor b) {
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  const Tiling t = choose_product_tiling(a.dim(0), b.dim(1), a.dim(1), a.dtype());
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  launch({.grid = resident_blocks(), .warps = t.warps, .cluster = t.cluster}, [&] {
    for (auto [i, j] : my_tiles(cdiv(c.dim(0), t.m), cdiv(c.dim(1), t.n))) {
      Var acc = zeros({t.m, t.n}, f32);
      for (Value k : range(cdiv(a.dim(1), t.k)))
        acc = mma(a.tile({t.m, t.k}, {i, k}), b.tile({t.k, t.n}, {k, j}), acc);
      store(c.tile({t.m, t.n}, {i, j}), cast(acc, c.dtype()));
    }
  });
  return c;
}

Tensor matmul(Tensor a, Tensor b) {
  require(a.rank() == 2 && b.rank() == 2, "a and b must be matrices");
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  require(a.dtype() == b.dtype(), "a and b must have one type");
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  const Tiling t = choose_product_tiling(a.dim(0), b.dim(1), a.dim(1), a.dtype(), {.turns = true});
  const Value rows = cdiv(c.dim(0), t.m), columns = cdiv(c.dim(1), t.n),
              steps = cdiv(a.dim(1), t.k);
  const Value blocks = minimum(resident_blocks(), cdiv(rows, t.cluster) * t.cluster * columns);
  const int consumers = t.warps * t.copies;
  const bool budgets = target().wgmma && consumers > 4 && size_of(a.dtype()) == 2;
  launch({.grid = blocks, .cluster = t.cluster}, [&] {
    const Pipeline ab =
        pipeline(t.stages, {shared({t.m, t.k}, a.dtype(), "a"), shared({t.k, t.n}, b.dtype(), "b")},
                 {.in_turn = true});
    Turns turns(t.copies);
    role({.warps = 4, .registers = budgets ? (consumers == 8 ? 40 : 32) : 0, .name = "producer"},
         [&] {
           for (auto [i, j] : my_tiles(rows, columns)) {
             for (Value k : range(steps)) {
               const Stage s = ab.produce();
               copy(a.tile({t.m, t.k}, {i, k}), s[0]);
               copy(b.tile({t.k, t.n}, {k, j}), s[1], {.multicast = true});
             }
           }
         });
    role({.warps = t.warps,
          .registers = budgets ? (consumers == 8 ? 232 : 160) : 0,
          .copies = t.copies,
          .name = "consumer"},
         [&] {
           ab.skip(role_copy() * steps);
           for (auto [i, j] : my_tiles(rows, columns)) {
             Var acc = zeros({t.m, t.n}, a.dtype() == f64 ? f64 : f32);
             turns.take();
             for ([[maybe_unused]] Value k : range(steps)) {
               const Stage s = ab.consume();
               acc = mma_async(s[0], s[1], acc);
               s.release_after(acc);
             }
             turns.pass();
             ab.skip((t.copies - 1) * steps);
             store(c.tile({t.m, t.n}, {i, j}), cast(wait(acc), c.dtype()));
           }
         });
  });
  return c;
}

}  // namespace

void add_matmul_kernels(std::vector<Kernel>& library) {
  library.push_back(define("matmul", matmul, {"a", "b"}));
  library.push_back(define("matmul_plain", matmul_plain, {"a", "b"}));
}

}  // namespace kiln::kernels
