// However a loop of products is spelled, it gives the host's values and gets the same schedule.

#include "tests/compiler/passes/spellings.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <random>
#include <set>

#include "compiler/inspect.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<double>;
using Decisions = std::set<std::string>;

Device& device_for(const std::string& target) {
  static std::map<std::string, std::unique_ptr<Device>> simulators;
  if (has_gpu() && gpu().target() == target) return gpu();
  std::unique_ptr<Device>& device = simulators[target];
  if (!device) device = make_simulator({.target = target, .sms = 2});
  return *device;
}

Numbers random_numbers(int64_t count) {
  static std::mt19937 engine(1);
  Numbers numbers(count);
  for (double& number : numbers) number = static_cast<int>(engine() % 7) - 3;
  return numbers;
}

/// Those that make the schedule, without their lines.
Decisions decisions_of(const Kernel& kernel, const Device& device, const Call& call) {
  Decisions kept;
  for (const std::string& line : detail::explain_decisions(kernel.ir(device.target(), call))) {
    const std::string decision = line.substr(line.find(": ") + 2);
    const auto has = [&](const char* words) { return decision.find(words) != std::string::npos; };
    if (std::ranges::none_of(std::array{"restates", "count up", "are counted", " instead, when",
                                        "passes its result", "launch starts", "expected: ", "...."},
                             has))
      kept.insert(decision.substr(0, decision.find(" and a producer")));
  }
  return kept;
}

/// Ragged in every extent. `a` has spare rows below the product's, for a kernel to write.
struct Product {
  static constexpr int64_t m = 150, n = 136, depth = 200;

  explicit Product(const std::string& target) : device(device_for(target)) {
    for (int64_t i = 0; i < m; ++i)
      for (int64_t j = 0; j < n; ++j)
        for (int64_t k = 0; k < depth; ++k)
          expected[i * n + j] += as[i * depth + k] * bs[k * n + j];
  }

  Decisions check(const MatmulSpelling& spelling) const {
    const Kernel kernel = jit(spelled_matmul, spelling);
    CHECK((run(kernel, device, a, b, offsets)[0].doubles() == expected));
    CHECK(kernel.variant(device.target(), call_with(a, b, offsets))->warnings ==
          std::vector<std::string>());
    return decisions_of(kernel, device, call_with(a, b, offsets));
  }

  Device& device;
  Numbers as = random_numbers((m + 1) * depth), bs = random_numbers(depth * n),
          expected = Numbers(m * n);
  Array a{device, f16, {m + 1, depth}, as}, b{device, f16, {depth, n}, bs};
  Array offsets{device, i32, {4}, {0, 64, 128, 192}};
};

std::string joined(const Decisions& decisions) {
  std::string text;
  for (const std::string& decision : decisions) text += decision + "\n";
  return text;
}

TEST_CASE("each spelling of a matmul gets the plain one's schedule") {
  const Product product("sm_90a");
  const Decisions plain = product.check({});
  CHECK_THAT(joined(plain), ContainsSubstring("copy by TMA") && ContainsSubstring("multicast") &&
                                ContainsSubstring("two consumers") &&
                                ContainsSubstring("slices, by TMA"));
  for (const auto& [name, spelling] : matmul_spellings()) {
    INFO(name);
    CHECK(product.check(spelling) == plain);
  }
}

TEST_CASE("random mixtures of spellings get the plain matmul's schedule, on every target") {
  std::mt19937 engine(1);
  for (const char* target : {"sm_80", "sm_90a", "sm_100a", "sm_120a"}) {
    const Product product(target);
    const Decisions plain = product.check({});
    for (int trial = 0; trial < 3; ++trial) {
      const MatmulSpelling spelling{.offset = static_cast<Offset>(engine() % 4),
                                    .loop = static_cast<Loop>(engine() % 4),
                                    .masked = engine() % 2 == 0,
                                    .writes_input = engine() % 2 == 0,
                                    .has_ptx = engine() % 2 == 0,
                                    .indices = static_cast<Indices>(trial)};
      INFO(target << ", trial " << trial);
      CHECK(product.check(spelling) == plain);
    }
  }
}

TEST_CASE("a plain loop is pipelined in a role and in a queue") {
  const Product product("sm_90a");
  for (const MatmulSpelling spelling : std::vector<MatmulSpelling>{
           {.tiles = Tiles::in_role}, {.tiles = Tiles::queued}, {.tiles = Tiles::drawn}})
    CHECK_THAT(joined(product.check(spelling)),
               ContainsSubstring("roles: ") && ContainsSubstring("copy by TMA") &&
                   !ContainsSubstring("not pipelined") && !ContainsSubstring("not TMA"));
}

TEST_CASE("any count of warps keeps TMA, the pipeline, the roles and the best product") {
  const auto [target, instruction] =
      GENERATE(std::pair("sm_90a", "mma by wgmma"), std::pair("sm_100a", "mma by tcgen05"));
  const Product product(target);
  for (const int warps : {1, 2, 6, 8, 12, 16, 21}) {
    INFO(warps << " warps for " << target);
    CHECK_THAT(joined(product.check({.warps = warps, .m = 128})),
               ContainsSubstring("roles: ") && ContainsSubstring("copy by TMA") &&
                   ContainsSubstring(instruction) && !ContainsSubstring("not pipelined") &&
                   !ContainsSubstring("not TMA"));
  }
}

TEST_CASE("consumers take turns wherever the registers of two hold their tiles") {
  const Product product("sm_90a");
  CHECK_THAT(joined(product.check({.warps = 8, .m = 128})),
             ContainsSubstring("two consumers of 8 warps"));
  CHECK_THAT(joined(product.check({.warps = 12, .m = 192, .n = 32})),
             ContainsSubstring("two consumers of 12 warps"));
  CHECK_THAT(joined(product.check({.warps = 8, .m = 128, .n = 256})),
             ContainsSubstring("schedule: split=1"));
}

TEST_CASE(
    "a kernel that could count its threads keeps its warps, and a full block has no producer") {
  const Product product("sm_90a");
  CHECK_THAT(
      joined(product.check({.has_ptx = true, .warps = 6})),
      ContainsSubstring("a consumer of 6 warps") && ContainsSubstring("no mma by warpgroups"));
  CHECK_THAT(
      joined(product.check({.warps = 32})),
      ContainsSubstring("load pipelined") && ContainsSubstring("no producer: there is no room"));
}

TEST_CASE("an offset that turns out to be unaligned, or before its slice, takes the other way") {
  Device& device = device_for(GENERATE("sm_90a", "sm_100a"));
  constexpr int64_t side = 64, rows = 100, depth = 200;
  const Kernel kernel = jit([](Tensor a, Tensor b, Tensor at) {
    const Tensor c = output({side, side}, f32);
    launch({}, [&] {
      const Tensor part =
          a.slice(0, load(at[0][0]), load(at[0][1])).slice(1, 0, load(at[0][1]) + 100);
      Var acc = zeros({side, side}, f32);
      for (Value k : range(1, at.dim(0)))
        acc = mma(part.window({side, side}, {load(at[k][0]), load(at[k][1])}),
                  b.tile({side, side}, {0, 0}), acc);
      store(c.tile({side, side}, {0, 0}), acc);
    });
  });
  const Numbers as = random_numbers(rows * depth), bs = random_numbers(side * side);
  const Numbers at = {10, 70, 0, 0, 0, 3, -5, 8, 30, 64, 0, 128, 0, -8, 80, 0, 0, 0};
  Numbers expected(side * side);
  for (size_t step = 2; step < at.size(); step += 2)
    for (int64_t i = 0; i < side * side * side; ++i) {
      const int64_t row = i / side / side, k = i % side, j = i / side % side;
      const double y = row + at[step], x = k + at[step + 1];
      if (y >= 0 && y < 70 && x >= 0 && x < 170)
        expected[row * side + j] += as[(y + 10) * depth + x] * bs[k * side + j];
    }
  const Array a(device, f16, {rows, depth}, as), b(device, f16, {side, side}, bs),
      places(device, i32, {9, 2}, at);
  CHECK((run(kernel, device, a, b, places)[0].doubles() == expected));
  CHECK_THAT(joined(decisions_of(kernel, device, call_with(a, b, places))),
             !ContainsSubstring("not TMA"));
}

TEST_CASE("each spelling of attention gets the plain one's schedule") {
  Device& device = device_for(GENERATE("sm_80", "sm_90a"));
  constexpr int64_t length = 150, size = 64;
  Numbers qs = random_numbers(length * size), ks = random_numbers(length * size),
          vs = random_numbers(length * size);
  Numbers expected(length * size);
  for (int64_t i = 0; i < length; ++i) {
    Numbers weights(i + 1);
    double total = 0;
    for (int64_t j = 0; j <= i; ++j) {
      for (int64_t d = 0; d < size; ++d) weights[j] += qs[i * size + d] * ks[j * size + d] / 8;
      total += weights[j] = std::exp(weights[j]);
    }
    for (int64_t j = 0; j <= i; ++j)
      for (int64_t d = 0; d < size; ++d)
        expected[i * size + d] += weights[j] / total * vs[j * size + d];
  }
  const auto array = [&](const Numbers& numbers) {
    return Array(device, f16, {1, length, size}, numbers);
  };
  const Array q = array(qs), k = array(ks), v = array(vs);
  Decisions plain;
  for (const auto& [name, spelling] : attention_spellings()) {
    INFO(name);
    const Kernel kernel = jit(spelled_attention, spelling);
    CHECK(std::ranges::equal(run(kernel, device, q, k, v)[0].doubles(), expected,
                             [](double a, double b) { return std::abs(a - b) < 0.01; }));
    const Decisions decisions = decisions_of(kernel, device, call_with(q, k, v));
    if (plain.empty()) plain = decisions;
    // A loop cannot fetch ahead for itself under a condition, so Ampere gives it a producer.
    if (spelling.conditional && device.target() == "sm_80")
      CHECK_THAT(joined(decisions), ContainsSubstring("roles: a consumer"));
    else
      CHECK(decisions == plain);
  }
  CHECK_THAT(joined(plain),
             ContainsSubstring("load pipelined") && !ContainsSubstring("not pipelined"));
}

}  // namespace
}  // namespace kiln::test
