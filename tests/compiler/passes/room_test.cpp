// A plain loop gets a schedule and an order of work that its shared memory and registers can hold.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <random>

#include "compiler/inspect.h"
#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<double>;

constexpr int64_t side = 128, length = 3 * side - 16;

/// Like attention with one tile of queries, on integers. It may drop half of the weights at random.
Tensor two_products(Tensor q, Tensor k, Tensor v, int64_t width, int stages, bool drops) {
  Tensor out = output(q.shape(), bf16);
  launch({.grid = cdiv(q.dim(0), side), .stages = stages}, [&] {
    const Value queries = load(q.tile({side, side}, {block(), 0}));
    Var acc = zeros({side, side}, f32), top = zeros({side, 1}, f32);
    for (const Value& j : range(cdiv(k.dim(0), width))) {
      const Value s = mma(queries, transpose(load(k.tile({width, side}, {j, 0}))));
      top = maximum(top, max(s, 1, keep_dims));
      const Value p = exp2(clamp(s - top, -2, 0), fast);
      const Value place = iota({side, width}, 0) * k.dim(0) + j * width + iota({side, width}, 1);
      const Value kept = drops ? where(random_uniform(7, place) < 0.5, p, 0) : p;
      acc = mma(cast(kept, v.dtype()), load(v.tile({width, side}, {j, 0})), acc * 0.5);
    }
    store(out.tile({side, side}, {block(), 0}), cast(acc, bf16));
  });
  return out;
}

Tensor draws() {
  Tensor out = output({side * length}, f32);
  launch({.grid = length}, [&] {
    store(out.tile({side}, {block()}), random_uniform(7, block() * side + arange(side)));
  });
  return out;
}

/// Checks the values, and gives the bytes that spill.
int64_t check(DType type, int64_t width, int stages, bool drops) {
  std::mt19937 engine(1);
  Numbers q(side * side), k(length * side), v(length * side), expected(side * side);
  for (Numbers* numbers : {&q, &k, &v})
    for (double& x : *numbers) x = static_cast<int>(engine() % 3) - 1;
  const std::unique_ptr<Device> device = make_simulator({.target = "sm_90a"});
  const Numbers uniform = run(jit(draws), *device)[0].doubles();
  for (int64_t row = 0; row < side; ++row) {
    double top = 0;
    for (int64_t first = 0; first < length; first += width) {
      Numbers s(std::min(width, length - first));
      for (int64_t i = 0; i < std::ssize(s) * side; ++i)
        s[i / side] += q[row * side + i % side] * k[first * side + i];
      top = std::max(top, std::ranges::max(s));
      for (int64_t c = 0; c < side; ++c) expected[row * side + c] /= 2;
      for (int64_t i = 0; i < std::ssize(s) * side; ++i)
        if (!drops || uniform[row * length + first + i / side] < 0.5)
          expected[row * side + i % side] +=
              std::exp2(std::max(s[i / side] - top, -2.)) * v[first * side + i];
    }
  }
  const Array qs(*device, type, {side, side}, q), ks(*device, type, {length, side}, k),
      vs(*device, type, {length, side}, v);
  const Kernel kernel = jit(two_products, width, stages, drops);
  CHECK((run(kernel, *device, qs, ks, vs)[0].doubles() ==
         Array(*device, bf16, {side, side}, expected).doubles()));
  return kernel.variant("sm_90a", call_with(qs, ks, vs))->resources.front().spilled_bytes;
}

TEST_CASE("operands that pass through shared memory leave room for the stages") {
  check(e4m3, side, GENERATE(0, 4), false);
}

TEST_CASE("a random number for each element of a product does not spill the tile") {
  CHECK(check(bf16, GENERATE(64, 128), 0, true) < 256);
}

/// Each row's greatest product, plus its exponentials if they are wanted.
Tensor best_matches(Tensor x, Tensor y, int64_t width, bool is_heavy) {
  const int64_t depth = specialize(x.dim(1));
  Tensor best = output({x.dim(0)}, f32);
  launch({.grid = cdiv(x.dim(0), side), .warps = 8}, [&] {
    const Value rows = load(x.tile({side, depth}, {block(), 0}));
    Var top = zeros({side}, f32);
    for (const Value& j : range(cdiv(y.dim(0), width))) {
      const Value s = mma(rows, transpose(load(y.tile({width, depth}, {j, 0}))));
      top = maximum(top, max(is_heavy ? exp2(s, fast) : s, 1));
    }
    store(best.tile({side}, {block()}), top);
  });
  return best;
}

std::string schedule_for(const Kernel& kernel, int64_t depth) {
  const Argument x = row_major(nullptr, bf16, {length, depth});
  for (const std::string& line : detail::explain_decisions(kernel.ir("sm_90a", call_with(x, x))))
    if (line.find(" schedule: ") != std::string::npos) return line;
  return "";
}

TEST_CASE("two blocks share an SM only where both have room") {
  const Kernel kernel = jit(best_matches, side, true);
  CHECK_THAT(schedule_for(kernel, 64), ContainsSubstring("occupancy=2"));
  CHECK_THAT(schedule_for(kernel, 256), !ContainsSubstring("occupancy=2"));
  CHECK_THROWS_WITH(schedule_for(kernel.with({{"schedule_occupancy", 2}}), 256),
                    ContainsSubstring("room_test.cpp") && ContainsSubstring("no room"));
}

TEST_CASE("warpgroups that wait for a lone product take turns, and do not alternate") {
  CHECK_THAT(schedule_for(jit(best_matches, GENERATE(64, 128), false), 256),
             ContainsSubstring("split=1") && ContainsSubstring("turns=1"));
}

TEST_CASE("an exact SiLU of a whole accumulator spills nothing") {
  const Kernel kernel = jit([](Tensor a, Tensor b) {
    Tensor y = output({side, 2 * side}, bf16);
    launch({}, [&] {
      Var acc = zeros({side, 2 * side}, f32);
      for (const Value& k : range(cdiv(a.dim(1), 64)))
        acc = mma(a.tile({side, 64}, {0, k}), b.tile({64, 2 * side}, {k, 0}), acc);
      store(y.tile({side, 2 * side}, {0, 0}), cast(acc / (1 + exp(-acc)), bf16));
    });
    return y;
  });
  Numbers a(side * side), b(2 * side * side), expected;
  for (int64_t i = 0; i < side; ++i) a[i * side + i] = 1;
  for (size_t i = 0; i < b.size(); ++i) b[i] = static_cast<double>(i % 61) / 4 - 7;
  for (const double x : b) expected.push_back(x / (1 + std::exp(-x)));
  const std::unique_ptr<Device> device = make_simulator({.target = "sm_90a"});
  const Array left(*device, bf16, {side, side}, a), right(*device, bf16, {side, 2 * side}, b);
  CHECK((run(kernel, *device, left, right)[0].doubles() ==
         Array(*device, bf16, {side, 2 * side}, expected).doubles()));
  CHECK(kernel.variant("sm_90a", call_with(left, right))->resources.front().spilled_bytes == 0);
}

}  // namespace
}  // namespace kiln
