// Loops of products as an author first writes them get enough warps and stages.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"
#include "tests/compiler/passes/decisions.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr int64_t height = 128, depth = 64;

using Numbers = std::vector<double>;

/// Small integers, so that every sum is exact.
Numbers draw(int64_t count) {
  std::mt19937 engine(count);
  Numbers numbers(count);
  for (double& number : numbers) number = static_cast<int>(engine() % 5) - 2;
  return numbers;
}

Numbers transposed(const Numbers& x, int64_t columns) {
  const int64_t rows = std::ssize(x) / columns;
  Numbers result(x.size());
  for (int64_t i = 0; i < rows * columns; ++i) result[i % columns * rows + i / columns] = x[i];
  return result;
}

Numbers product_of(const Numbers& a, const Numbers& b, int64_t inner) {
  const int64_t columns = std::ssize(b) / inner;
  Numbers c(a.size() / inner * columns);
  for (int64_t i = 0; i < std::ssize(c); ++i)
    for (int64_t k = 0; k < inner; ++k)
      c[i] += a[i / columns * inner + k] * b[k * columns + i % columns];
  return c;
}

/// Each step's product is multiplied by a tile of `factors`, which has 128 columns for each step.
Tensor weighted(Tensor a, Tensor b, Tensor factors) {
  Tensor c = output({a.dim(0), height}, f32);
  launch({.grid = cdiv(a.dim(0), height)}, [&] {
    Var acc = zeros({height, height}, f32);
    for (const Value& k : range(cdiv(a.dim(1), depth)))
      acc += mma(a.tile({height, depth}, {block(), k}), b.tile({depth, height}, {k, 0})) *
             cast(load(factors.tile({height, height}, {block(), k})), f32);
    store(c.tile({height, height}, {block(), 0}), acc);
  });
  return c;
}

TEST_CASE("a large tile that is no operand comes in a stage, and two sums get eight warps") {
  constexpr int64_t rows = 150, steps = 5, width = steps * depth - 8;
  const auto a = draw(rows * width), b = draw(width * height), f = draw(rows * steps * height);
  std::vector<double> expected(rows * height);
  for (int64_t i = 0; i < rows * height; ++i)
    for (int64_t k = 0; k < width; ++k)
      expected[i] += a[i / height * width + k] * b[k * height + i % height] *
                     f[(i / height * steps + k / depth) * height + i % height];

  Device& device = has_gpu() ? gpu() : simulator();
  const Array left(device, f16, {rows, width}, a), right(device, f16, {width, height}, b),
      factors(device, f16, {rows, steps * height}, f);
  const Kernel kernel = jit(weighted);
  CHECK(run(kernel, device, left, right, factors)[0].doubles() == expected);
  const auto call = call_with(left, right, factors);
  CHECK_THAT(decisions_of(kernel, call), ContainsSubstring(": 8 warps") &&
                                             ContainsSubstring("test.cpp:53: load pipelined") &&
                                             ContainsSubstring("test.cpp:54: load pipelined"));
  CHECK(kernel.variant("sm_90a", call)->warnings.empty());
}

TEST_CASE("thinner slices of the result make room for a fourth stage") {
  const Kernel kernel = jit([](Tensor a, Tensor b, Tensor narrow) {
    const Tensor c = output({a.dim(0), 256}, f16), d = output({a.dim(0), 16}, f32);
    launch({.grid = cdiv(a.dim(0), height)}, [&] {
      Var wide = zeros({height, 256}, f32), thin = zeros({height, 16}, f32);
      for (const Value& k : range(cdiv(a.dim(1), depth))) {
        const Value rows = load(a.tile({height, depth}, {block(), k}));
        wide = mma(rows, b.tile({depth, 256}, {k, 0}), wide);
        thin = mma(rows, narrow.tile({depth, 16}, {k, 0}), thin);
      }
      store(c.tile({height, 256}, {block(), 0}), cast(wide, f16));
      store(d.tile({height, 16}, {block(), 0}), thin);
    });
  });
  const Array x(simulator(), f16, {256, 256});
  CHECK_THAT(decisions_of(kernel, call_with(x, x, x)), ContainsSubstring("pipelined in 4 stages"));
}

TEST_CASE("split consumers each sum their own rows of the left operand, with no barrier") {
  const Kernel kernel = jit([](Tensor columns, Tensor b, Tensor totals) {
    const Tensor a = columns.transpose();
    const Tensor c = output({a.dim(0), height}, f32);
    launch({.grid = cdiv(a.dim(0), height), .warps = 8}, [&] {
      Var acc = zeros({height, height}, f32), total = zeros({height}, f32);
      for (const Value& k : range(cdiv(a.dim(1), depth))) {
        const Value rows = load(a.tile({height, depth}, {block(), k}));
        acc = mma(rows, b.tile({depth, height}, {k, 0}), acc);
        total += sum(cast(rows, f32), 1);
      }
      store(c.tile({height, height}, {block(), 0}), acc);
      atomic_add(totals.tile({height}, {block()}), total, {.order = Order::relaxed});
    });
  });
  constexpr int64_t rows = 200, inner = 184;
  const Numbers a = draw(rows * inner), b = draw(inner * height);
  Device& device = has_gpu() ? gpu() : simulator();
  const Array left(device, f16, {inner, rows}, transposed(a, inner)),
      right(device, f16, {inner, height}, b);
  Array totals(device, f32, {rows}, Numbers(rows));
  const Kernel split = kernel.with({{"schedule_split", 1}});
  CHECK(run(split, device, left, right, totals)[0].doubles() == product_of(a, b, inner));
  CHECK(totals.doubles() == product_of(a, Numbers(inner, 1), inner));
  CHECK_THAT(split.variant("sm_90a", call_with(left, right, totals))->ptx,
             ContainsSubstring("ldmatrix"));
}

TEST_CASE("a product whose right operand is computed is transposed") {
  for (const int64_t m : {16, 128}) {
    const Kernel kernel = jit([m](Tensor a, Tensor weights, Tensor start) {
      const Tensor c = output(start.shape(), f32);
      launch({.grid = {cdiv(c.dim(0), m), cdiv(c.dim(1), height)}}, [&] {
        Var acc = load(start.tile({m, height}, {block(0), block(1)}));
        for (const Value& k : range(cdiv(a.dim(1), depth)))
          acc = mma(a.tile({m, depth}, {block(0), k}),
                    cast(load(weights.tile({depth, height}, {k, block(1)})), bf16), acc);
        store(c.tile({m, height}, {block(0), block(1)}), acc);
      });
    });
    constexpr int64_t rows = 150, inner = 136, columns = 208;
    const Numbers a = draw(rows * inner), b = draw(inner * columns), c = draw(rows * columns);
    Numbers expected = product_of(a, b, inner);
    std::ranges::transform(expected, c, expected.begin(), std::plus());
    Device& device = has_gpu() ? gpu() : simulator();
    const Array left(device, bf16, {rows, inner}, a), right(device, i8, {inner, columns}, b),
        start(device, f32, {rows, columns}, c);
    CHECK(run(kernel, device, left, right, start)[0].doubles() == expected);
    CHECK_THAT(decisions_of(kernel, call_with(left, right, start)),
               ContainsSubstring("the product is transposed"));
  }
}

TEST_CASE("loops that follow each other share their stages, whatever tensors they read") {
  const Kernel kernel = jit([](Tensor a, Tensor b, Tensor x, Tensor y) {
    const Tensor c = output({a.dim(0), 256}, f16);
    launch({.grid = cdiv(a.dim(0), height)}, [&] {
      Var acc = zeros({height, 256}, f32);
      for (const auto& [left, right] : {std::pair(a, b), {x, y}})
        for (const Value& k : range(cdiv(left.dim(1), depth)))
          acc =
              mma(left.tile({height, depth}, {block(), k}), right.tile({depth, 256}, {k, 0}), acc);
      store(c.tile({height, 256}, {block(), 0}), cast(acc, f16));
    });
  });
  constexpr int64_t rows = 150, first = 328, second = 72;
  const Numbers a = draw(rows * first), b = draw(first * 256), x = draw(rows * second),
                y = draw(second * 256);
  Numbers expected = product_of(a, b, first);
  std::ranges::transform(expected, product_of(x, y, second), expected.begin(), std::plus());
  Device& device = has_gpu() ? gpu() : simulator();
  const Array p(device, f16, {rows, first}, a), q(device, f16, {first, 256}, b),
      r(device, f16, {rows, second}, x), s(device, f16, {second, 256}, y);
  CHECK(run(kernel, device, p, q, r, s)[0].doubles() == expected);
  CHECK_THAT(decisions_of(kernel, call_with(p, q, r, s)),
             ContainsSubstring("pipelined in 4 stages"));
}

TEST_CASE("a backward pass keeps a transposed operand in shared memory, and TMA adds its sums") {
  // With p = k q', it gives the sum of p q over q's tiles, and adds p' k to each of them.
  const Kernel kernel = jit([](Tensor q, Tensor k, Tensor dq) {
    const Tensor dk = output(k.shape(), f32);
    launch({.grid = cdiv(k.dim(0), height)}, [&] {
      const Value keys = load(k.tile({height, depth}, {block(), 0}));
      Var acc = zeros({height, depth}, f32);
      for (const Value& i : range(cdiv(q.dim(0), depth))) {
        const Value queries = load(q.tile({depth, depth}, {i, 0}));
        const Value p = cast(mma(keys, transpose(queries)), f16);
        acc = mma(p, queries, acc);
        atomic_add(dq.tile({depth, depth}, {i, 0}), mma(transpose(p), keys),
                   {.order = Order::relaxed});
      }
      store(dk.tile({height, depth}, {block(), 0}), acc);
    });
  });
  constexpr int64_t queries = 300, keys = 200;
  const Numbers q = draw(queries * depth), k = draw(keys * depth);
  Device& device = has_gpu() ? gpu() : simulator();
  const Array x(device, f16, {queries, depth}, q), y(device, f16, {keys, depth}, k);
  Array dq(device, f32, {queries, depth}, Numbers(q.size()));
  CHECK(run(kernel, device, x, y, dq)[0].doubles() ==
        product_of(product_of(k, transposed(q, depth), depth), q, queries));
  CHECK(dq.doubles() == product_of(product_of(q, transposed(k, depth), depth), k, keys));
  CHECK_THAT(kernel.variant("sm_90a", call_with(x, y, dq))->ptx,
             ContainsSubstring("cp.reduce.async.bulk.tensor") &&
                 !ContainsSubstring("red.relaxed") &&
                 !ContainsSubstring("ldmatrix.sync.aligned.m8n8.x4.trans"));
}

TEST_CASE("a consumer that needs no index of a masked loop only counts its iterations") {
  const Kernel kernel = jit([](Tensor q, Tensor k, Tensor used) {
    const Tensor out = output(q.shape(), f32);
    launch({.grid = cdiv(q.dim(0), height)}, [&] {
      const Value queries = load(q.tile({height, depth}, {block(), 0}));
      Var acc = zeros({height, depth}, f32);
      for (const Value& j : range(used.dim(0))) {
        for (auto _ : when(load(used[j]) != 0)) {
          const Value keys = load(k.tile({depth, depth}, {j, 0}));
          acc = mma(cast(mma(queries, transpose(keys)), f16), keys, acc);
        }
      }
      store(out.tile({height, depth}, {block(), 0}), acc);
    });
  });
  constexpr int64_t queries = 150, keys = 6 * depth;
  const Numbers q = draw(queries * depth), k = draw(keys * depth), flags{0, 1, 0, 0, 1, 1};
  Numbers kept = k;
  for (size_t i = 0; i < k.size(); ++i) kept[i] *= flags[i / (depth * depth)];
  Device& device = has_gpu() ? gpu() : simulator();
  const Array x(device, f16, {queries, depth}, q), y(device, f16, {keys, depth}, k),
      used(device, i32, {6}, flags);
  CHECK(run(kernel, device, x, y, used)[0].doubles() ==
        product_of(product_of(q, transposed(kept, depth), depth), kept, keys));
  CHECK_THAT(decisions_of(kernel, call_with(x, y, used)),
             ContainsSubstring("only the producer looks"));
}

TEST_CASE("a short iteration loads its scale before it waits for its operands") {
  const Kernel kernel = jit([](Tensor a, Tensor b, Tensor scales) {
    const Tensor c = output({a.dim(0), depth}, f32);
    launch({.grid = cdiv(a.dim(0), depth)}, [&] {
      Var acc = zeros({depth, depth}, f32);
      for (const Value& k : range(cdiv(a.dim(1), depth)))
        acc += mma(a.tile({depth, depth}, {block(), k}), b.tile({depth, depth}, {k, 0})) *
               load(scales[k]);
      store(c.tile({depth, depth}, {block(), 0}), acc);
    });
  });
  const Array x(simulator(), f16, {256, 256}), scales(simulator(), f32, {4});
  const std::string ptx = kernel.variant("sm_90a", call_with(x, x, scales))->ptx;
  const size_t product = ptx.find("wgmma.mma_async");
  CHECK(ptx.find("ld.global") < ptx.rfind("mbarrier.try_wait", product));
}

TEST_CASE("no schedule is chosen that leaves products too few registers") {
  const Array x(simulator(), bf16, {1024, 1024});
  const Kernel low_rank = jit([](Tensor a, Tensor b, Tensor down, Tensor up) {
    const Tensor c = output({a.dim(0), b.dim(1)}, bf16);
    launch({.grid = {cdiv(c.dim(0), height), cdiv(c.dim(1), height)}}, [&] {
      Var acc = zeros({height, height}, f32), low = zeros({height, 32}, f32);
      for (const Value& k : range(cdiv(a.dim(1), depth))) {
        const Value rows = load(a.tile({height, depth}, {block(0), k}));
        acc = mma(rows, b.tile({depth, height}, {k, block(1)}), acc);
        low = mma(rows, down.tile({depth, 32}, {k, 0}), low);
      }
      acc = mma(cast(low, bf16), up.tile({32, height}, {0, block(1)}), acc);
      store(c.tile({height, height}, {block(0), block(1)}), cast(acc, bf16));
    });
  });
  CHECK(low_rank.variant("sm_90a", call_with(x, x, x, x))->warnings.empty());

  const Kernel nearest = jit([](Tensor a, Tensor b) {
    const Tensor c = output({cdiv(a.dim(0), height)}, f32);
    launch({.grid = c.dim(0)}, [&] {
      const Value rows = load(a.tile({height, height}, {block(), 0}));
      Var best = full({height}, -infinity, f32);
      for (const Value& j : range(cdiv(b.dim(1), height)))
        best = maximum(best, max(mma(rows, b.tile({height, height}, {0, j})), 1));
      store(c[block()], sum(best, 0));
    });
  });
  CHECK(nearest.variant("sm_90a", call_with(x, x))->warnings.empty());
}

}  // namespace
}  // namespace kiln
