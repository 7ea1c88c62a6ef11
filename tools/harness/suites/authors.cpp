// Kernels as an author would first write them, for `tools/bench authors`.

#include "../../../tests/compiler/passes/spellings.h"

namespace kiln::test {
namespace {

/// The README's kernel, with its tiling.
Tensor readme_matmul(Tensor a, Tensor b) {
  const Tiling t{128, 256, 64};
  Tensor c = output({a.dim(0), b.dim(1)}, a.dtype());
  launch({.grid = {cdiv(c.dim(0), t.m), cdiv(c.dim(1), t.n)}}, [&] {
    Var acc = zeros({t.m, t.n}, f32);
    for (const Value& k : range(cdiv(a.dim(1), t.k)))
      acc = mma(a.tile({t.m, t.k}, {block(0), k}), b.tile({t.k, t.n}, {k, block(1)}), acc);
    store(c.tile({t.m, t.n}, {block(0), block(1)}), cast(acc, c.dtype()));
  });
  return c;
}

/// For each point, the index of the nearest centre. `norms` holds each centre's squared length.
Tensor nearest_centres(Tensor points, Tensor centres, Tensor norms) {
  const int64_t size = specialize(points.dim(1));
  const int64_t m = tunable("m", {64, 128}, 128), n = tunable("n", {32, 64, 128}, 64);
  const auto blocks = static_cast<int>(tunable("blocks", {2, 3, 4}, 3));
  Tensor nearest = output({points.dim(0)}, i32);
  launch({.grid = cdiv(points.dim(0), m), .warps = 4, .occupancy = blocks}, [&] {
    const Value x = load(points.tile({m, size}, {block(), 0}));
    Var least = full({m}, infinity, f32), best = zeros({m}, i32);
    for (const Value& j : range(cdiv(centres.dim(0), n))) {
      const Value distance = load(norms.tile({n}, {j}), {.padding = infinity}) -
                             2 * mma(x, transpose(load(centres.tile({n, size}, {j, 0}))));
      const Value here = min(distance, 1);
      best = where(here < least, j * n + argmin(distance, 1), best);
      least = minimum(least, here);
    }
    store(nearest.tile({m}, {block()}), best);
  });
  return nearest;
}

/// Each token's k likeliest experts, and their shares among those k.
void route(Tensor logits, int k) {
  const int64_t experts = specialize(logits.dim(1)), rows = 1024 / experts;
  const Tensor chosen = output({logits.dim(0), k}, i32), shares = output({logits.dim(0), k}, f32);
  launch({.grid = cdiv(logits.dim(0), rows), .warps = 4}, [&] {
    const Sorted top = top_k(load(logits.tile({rows, experts}, {block(), 0})), k);
    const Value weights = exp(top.values - max(top.values, 1, keep_dims), fast);
    store(chosen.tile({rows, k}, {block(), 0}), top.indices);
    store(shares.tile({rows, k}, {block(), 0}), divide(weights, sum(weights, 1, keep_dims), fast));
  });
}

/// `count` loads and stores, or products, one after another.
Tensor unrolled(Tensor x, int count, bool products) {
  Tensor y = output(x.shape(), x.dtype());
  launch({.warps = 4}, [&] {
    Value acc = zeros({64, 64}, f32);
    for (int i = 0; i < count; ++i) {
      const Tensor tile = x.tile({64, 64}, {i, 0});
      if (products)
        acc = mma(tile, x.tile({64, 64}, {i, 1}), acc);
      else
        store(y.tile({8, 128}, {i, 0}), load(x.tile({8, 128}, {i, 0})) * 2);
    }
    if (products) store(y.tile({64, 64}, {0, 0}), cast(acc, y.dtype()));
  });
  return y;
}

std::vector<Kernel> define_all() {
  std::vector<Kernel> all{
      define("readme_matmul", readme_matmul, {"a", "b"}),
      define("nearest_centres", nearest_centres, {"points", "centres", "norms"}),
      define("route", route, {"logits", "k"}),
      define("unrolled", unrolled, {"x", "count", "products"})};
  auto matmuls = matmul_spellings();
  matmuls.insert({{"plain", {}},
                  {"in_role", {.tiles = Tiles::in_role}},
                  {"queued", {.tiles = Tiles::queued}},
                  {"drawn", {.tiles = Tiles::drawn}}});
  for (auto [name, spelling] : matmuls) {
    spelling.m = 128;
    spelling.warps = 8;
    all.push_back(define("matmul_" + name, spelled_matmul, {"a", "b", "offsets"}, spelling));
  }
  for (const int warps : {2, 4, 6, 12, 16})
    all.push_back(define("matmul_warps" + std::to_string(warps), spelled_matmul,
                         {"a", "b", "offsets"}, MatmulSpelling{.warps = warps, .m = 128}));
  for (auto [name, spelling] : attention_spellings()) {
    spelling.m = spelling.n = 128;
    all.push_back(define("attention_" + name, spelled_attention, {"q", "k", "v"}, spelling));
  }
  for (const int stages : {0, 1})
    all.push_back(define(stages == 0 ? "row_prefetched" : "row_plain", spelled_row_maximum, {"x"},
                         Loop::counted, Offset::multiplied, stages));
  return all;
}

const std::vector<Kernel> kernels = define_all();

}  // namespace
}  // namespace kiln::test
