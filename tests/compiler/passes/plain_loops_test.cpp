// Loops of products as an author first writes them get enough warps and stages.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>

#include "compiler/inspect.h"
#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr int64_t height = 128, depth = 64;

std::string decisions_for(const Kernel& kernel, const Call& call) {
  std::string text;
  for (const std::string& line : detail::explain_decisions(kernel.ir("sm_90a", call)))
    text += line + "\n";
  return text;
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
  std::mt19937 engine(1);
  const auto draw = [&](int64_t count) {
    std::vector<double> numbers(count);
    for (double& number : numbers) number = static_cast<int>(engine() % 5) - 2;
    return numbers;
  };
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
  CHECK_THAT(decisions_for(kernel, call),
             ContainsSubstring(": 8 warps") && ContainsSubstring("test.cpp:34: load pipelined"));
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
  CHECK_THAT(decisions_for(kernel, call_with(x, x, x)), ContainsSubstring("pipelined in 4 stages"));
}

}  // namespace
}  // namespace kiln
