// The parts that `gemm` is built from, in kernels as an author would write them.

#include "dsl/kiln.h"
#include "runtime/plan.h"
#include "tests/kernels/harness.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;

/// x times the transpose of `weight`. It also adds up each tile's columns, rows past the edge too.
void plain_linear(Tensor x, Tensor weight, Tiling t) {
  const Tensor y = output({x.dim(0), weight.dim(0)}, f32);
  const Tensor sums = output({cdiv(x.dim(0), t.transposed ? 8 : t.m), weight.dim(0)}, f32);
  const TileScheduler tiles(
      t, 1, y.dim(0), y.dim(1), x.dim(1), f32, [&](const Value& acc, const ProductTile& tile) {
        store(tile.of(y.expand_dims(0)), acc);
        store(tile.columns_of(sums[tile.row / tile.shape[0]]), sum(acc, 0, keep_dims));
      });
  const Tensor a = t.transposed ? weight : x, b = (t.transposed ? x : weight).transpose();
  launch({.grid = tiles.grid(), .warps = t.warps, .cluster = t.cluster, .stages = t.stages}, [&] {
    for (const TileWork& w : tiles.my_work()) {
      Var acc = zeros({t.m, t.n}, f32);
      for (Value k : range(w.first_step, w.end_step))
        acc = mma(a.tile({t.m, t.k}, {w.row, k}), b.tile({t.k, t.n}, {k, w.column}), acc);
      tiles.deliver(w, acc);
    }
  });
}

/// Gives the variant.
auto check_plain_linear(const Tiling& t, int64_t tokens, int64_t outputs, int64_t depth) {
  const Kernel kernel = jit(plain_linear, t);
  const Data x = integers(f16, {tokens, depth}, -3, 3), w = integers(f16, {outputs, depth}, -3, 3);
  const int64_t height = t.transposed ? 8 : t.m;
  std::vector<double> product(tokens * outputs), sums((tokens + height - 1) / height * outputs);
  for (int64_t i = 0; i < tokens * outputs; ++i) {
    for (int64_t k = 0; k < depth; ++k)
      product[i] += x.values[i / outputs * depth + k] * w.values[i % outputs * depth + k];
    sums[i / outputs / height * outputs + i % outputs] += product[i];
  }
  for_each_result({.kernel = "plain_linear", .inputs = {x, w}, .own = &kernel},
                  [&](const std::vector<Data>& out) {
                    CHECK(out[0].values == product);
                    CHECK(out[1].values == sums);
                  });
  return kernel.known_variants().at(0);
}

TEST_CASE("a plain loop that a cluster splits keeps its producer") {
  for (const int parts : {2, 3, 8}) {
    INFO(parts << " parts");
    const Tiling t{.m = 64,
                   .n = 16,
                   .k = 64,
                   .cluster = parts,
                   .transposed = true,
                   .cluster_axis = ClusterAxis::k};
    CHECK(check_plain_linear(t, 21, 136, 328)->plan.launches.at(0).threads > 32 * t.warps);
  }
  for (const int warps : {4, 8})
    check_plain_linear(
        {.m = 128, .n = 96, .k = 64, .warps = warps, .cluster = 4, .cluster_axis = ClusterAxis::k},
        130, 104, 584);
}

TEST_CASE("rows past the edge are zeros in every step, though only the first steps pad them") {
  // Each block has whole tiles before and after one on the edge.
  for (const int64_t tokens : {1, 131}) {
    const auto variant = check_plain_linear({.m = 64, .n = 64, .k = 64}, tokens, 1096, 456);
    const auto is_short = [](const detail::TensorMap& map) { return map.box[1] < 0; };
    CHECK(std::ranges::count_if(variant->plan.launches.at(0).tensor_maps, is_short) == 2);
  }
}

TEST_CASE("sum_over_cluster names what it cannot add") {
  const auto refusal = [](int64_t rows, bool looped) {
    return jit([=](Tensor x) {
             launch({.grid = 2, .warps = 4, .cluster = 2}, [&] {
               const auto add = [&] {
                 sum_over_cluster(load(x.tile({rows, 16}, {0, 0})),
                                  [](const Value&, const Value&) {});
               };
               if (!looped) return add();
               for ([[maybe_unused]] Value i : range(2)) add();
             });
           })
        .ir("sm_90a", call_with(row_major(nullptr, f32, {64, 16})));
  };
  CHECK_THROWS_WITH(refusal(32, false), ContainsSubstring("a multiple of [64,8]"));
  CHECK_THROWS_WITH(refusal(64, true), ContainsSubstring("in a loop"));
}

}  // namespace
}  // namespace kiln::test
