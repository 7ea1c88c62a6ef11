// The parts that `gemm` is built from, in kernels as an author would write them.

#include "dsl/kiln.h"
#include "runtime/internal/knobs.h"
#include "runtime/internal/variant_table.h"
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

void product_in_turn(Tensor a, Tensor b) {
  const Tiling t{.m = 64, .n = 64, .k = 64, .copies = 2, .split = true};
  const Tensor c = output({1, a.dim(0), b.dim(1)}, f32);
  const TileScheduler tiles(
      t, 1, a.dim(0), b.dim(1), a.dim(1), f32,
      [&](const Value& acc, const ProductTile& tile) { store(tile.of(c), acc); });
  launch({.grid = tiles.grid(), .occupancy = 1}, [&] {
    const Pipeline ab =
        pipeline(20, {shared({t.m, 32}, f16), shared({32, t.n}, f16)}, {.in_turn = true});
    Turns turns(t.copies);
    role({.copies = t.copies}, [&] {
      for (const TileWork& w : tiles.my_work()) {
        Var acc = zeros({t.m, t.n}, f32);
        ab.skip(2 * w.skipped_steps);
        turns.take();
        for ([[maybe_unused]] Value k : range(2 * w.first_step, 2 * w.end_step)) {
          const Stage s = ab.consume();
          acc = mma(s[0], s[1], acc);
          s.release();
        }
        turns.pass();
        tiles.deliver(w, acc);
      }
    });
    role({.warps = 1}, [&] {
      for (const TileWork& w : tiles.my_work())
        for (Value k : range(2 * w.first_step, 2 * w.end_step)) {
          const Stage s = ab.produce();
          copy(a.tile({t.m, 32}, {w.row, k}), s[0]);
          copy(b.tile({32, t.n}, {k, w.column}), s[1]);
        }
    });
  });
  tiles.finish();
}

TEST_CASE("the copies of an author's role take whole and cut tiles in turn") {
  constexpr int64_t m = 130, n = 440, k = 328;
  const Kernel kernel = jit(product_in_turn);
  const Data a = integers(f16, {m, k}, -3, 3), b = integers(f16, {k, n}, -3, 3);
  std::vector<double> product(m * n);
  for (int64_t i = 0; i < m * n * k; ++i)
    product[i / k] += a.values[i / k / n * k + i % k] * b.values[i % k * n + i / k % n];
  for_each_result({.kernel = "product_in_turn", .inputs = {a, b}, .own = &kernel},
                  [&](const std::vector<Data>& out) { CHECK(out[0].values == product); });
}

TEST_CASE("the cost model ranks an author's tilings for the card's count of SMs") {
  const auto rows_chosen = [](int64_t m, int sms) {
    int64_t rows = 0;
    const Kernel kernel = jit([&](Tensor a) {
      rows = choose_tiling({Tiling{128, 128, 64, 8}, Tiling{64, 128, 64, 4}},
                           {a.dim(0), 128, a.dim(1)}, "")
                 .m;
    });
    const detail::Knobs knobs({}, detail::Knobs::Misfit::refuse);
    const Argument a = row_major(nullptr, bf16, {m, 4096});
    kernel.table().source()->ir({.target = "sm_90a", .arguments = {&a, 1}, .sms = sms});
    return rows;
  };
  // The smaller tile pays only while the larger would leave SMs idle.
  CHECK(rows_chosen(64 * 132, 132) == 64);
  CHECK(rows_chosen(64 * 132, 66) == 128);
  CHECK(rows_chosen(128 * 132, 132) == 128);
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
