// An epilogue gets the right tiles when the producer loads them. KILN_RANDOM_SCHEDULES sets how
// many random kernels are tried.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"
#include "tests/compiler/passes/decisions.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<double>;

constexpr int64_t step = 64;
constexpr int padding = 3;

struct Layer {
  int64_t m = 128, n = 256;
  bool uneven = false;  ///< Each row of tiles starts a step later, so some have no step at all.
  bool in_place = false;
};

/// c = a b + bias + residual. The bias may be short, and is then padded.
void layer(Tensor a, Tensor b, Tensor bias, Tensor residual, Tensor c, Layer p) {
  launch({.grid = {cdiv(c.dim(0), p.m), cdiv(c.dim(1), p.n)}}, [&] {
    const Value i = block(0), j = block(1);
    Var acc = zeros({p.m, p.n}, f32);
    for (const Value& k : range(p.uneven ? i : 0, cdiv(a.dim(1), step)))
      acc = mma(a.tile({p.m, step}, {i, k}), b.tile({step, p.n}, {k, j}), acc);
    const Value old = load((p.in_place ? c : residual).tile({p.m, p.n}, {i, j}));
    store(c.tile({p.m, p.n}, {i, j}),
          cast(acc + load(bias.tile({p.n}, {j}), {.padding = padding}) + cast(old, f32), f16));
  });
}

std::string decisions_for(const Kernel& kernel, const std::string& target = "sm_90a") {
  const Argument square = row_major(nullptr, f16, {328, 328}),
                 bias = row_major(nullptr, f32, {328});
  return decisions_of(kernel, call_with(square, square, bias, square, square), target);
}

void check_layer(const Kernel& kernel, const Layer& p, Device& device, std::mt19937& engine) {
  const auto extent = [&](int64_t most) {
    return 8 + static_cast<int64_t>(engine() % most) / 8 * 8;
  };
  const auto draw = [&](int64_t count) {
    Numbers numbers(count);
    for (double& number : numbers) number = static_cast<int>(engine() % 5) - 2;
    return numbers;
  };
  const int64_t rows = extent(4 * p.m), columns = extent(3 * p.n), depth = extent(5 * step);
  const Numbers a = draw(rows * depth), b = draw(depth * columns), bias = draw(extent(columns)),
                residual = draw(rows * columns);
  Numbers expected = residual;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      expected[i * columns + j] += j < std::ssize(bias) ? bias[j] : padding;
      for (int64_t k = p.uneven ? i / p.m * step : 0; k < depth; ++k)
        expected[i * columns + j] += a[i * depth + k] * b[k * columns + j];
    }
  }
  const Array c(device, f16, {rows, columns}, p.in_place ? residual : draw(rows * columns));
  run(kernel, device, Array(device, f16, {rows, depth}, a), Array(device, f16, {depth, columns}, b),
      Array(device, f32, {std::ssize(bias)}, bias), Array(device, f16, {rows, columns}, residual),
      c);
  CHECK((c.doubles() == expected));
}

TEST_CASE("random schedules whose producer loads the epilogue's tiles give the host's results") {
  const char* wanted = std::getenv("KILN_RANDOM_SCHEDULES");
  for (int seed = 0; seed < (wanted ? std::stoi(wanted) : 20); ++seed) {
    std::mt19937 engine(seed);
    const auto one_in = [&](unsigned count) { return engine() % count == 0; };
    const std::string target =
        std::array{"sm_90a", "sm_90a", "sm_100a", "sm_90a", "sm_120a"}[seed % 5];
    const int64_t widest = target == "sm_120a" ? 64 : 256;
    const Layer p{one_in(3) ? 64 : 128, std::max<int64_t>(64, widest >> engine() % 3), one_in(3),
                  one_in(5)};
    const auto draw = [&] {
      Configuration choices{{"schedule_epilogue", 1}};
      for (const std::string field :
           {"persistent", "pairs", "alternate", "split", "overlap", "turns", "lag1"})
        if (one_in(3)) choices.push_back({"schedule_" + field, !one_in(3)});
      return choices;
    };
    Kernel kernel = jit(layer, p);
    std::string decisions;
    kernel = kernel.with(draw_schedule(
        kernel, draw, [&](const Kernel& k) { decisions = decisions_for(k, target); }));
    INFO("seed " << seed << "\n" << decisions);
    CHECK_THAT(decisions, ContainsSubstring("load pipelined in 1 stages"));
    check_layer(kernel, p, *make_simulator({.target = target, .sms = 2}), engine);
    if (has_gpu() && gpu().target() == target) check_layer(kernel, p, gpu(), engine);
  }
}

TEST_CASE("the producer loads a residual, unless the launch writes it or there is no room") {
  const auto loads_ahead = ContainsSubstring("epilogue=1");
  CHECK_THAT(decisions_for(jit(layer, Layer{})), loads_ahead && ContainsSubstring("in 3 stages"));
  CHECK_THAT(decisions_for(jit(layer, Layer{.in_place = true})), ContainsSubstring("in 4 stages"));
  const Kernel deep = jit(layer, Layer{}).with({{"schedule_stages", 4}});
  CHECK_THAT(decisions_for(deep), !loads_ahead && ContainsSubstring("in 4 stages"));
  CHECK_THROWS_WITH(
      decisions_for(jit(layer, Layer{}).with({{"schedule_stages", 4}, {"schedule_epilogue", 1}})),
      ContainsSubstring("epilogues_test.cpp") && ContainsSubstring("no room"));
}

}  // namespace
}  // namespace kiln
