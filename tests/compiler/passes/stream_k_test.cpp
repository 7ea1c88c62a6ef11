// However stream-K cuts the last wave, each tile gets its whole sum, and its epilogue runs once.
// KILN_RANDOM_SCHEDULES sets how many random kernels are tried.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"
#include "runtime/tune.h"
#include "tests/compiler/passes/decisions.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<double>;

constexpr int64_t depth_of_step = 64;

struct Product {
  enum Start : uint8_t { zero, three, old_result };

  int64_t m = 64, n = 64;
  int warps = 4;
  Start start = zero;
  bool has_second_sum = false;  ///< Of a's rows, which is added to each column.
  int64_t first_step = 0;
};

/// Adds a b to c, so that a tile that was finished twice would count twice.
void add_product(Tensor a, Tensor b, Tensor c, Product p) {
  launch({.grid = {cdiv(c.dim(1), p.m), cdiv(c.dim(2), p.n), c.dim(0)}, .warps = p.warps}, [&] {
    const Tensor own = c.tile({p.m, p.n}, {block(2), block(0), block(1)});
    Var acc = p.start == Product::old_result
                  ? load(own)
                  : full({p.m, p.n}, p.start == Product::three ? 3 : 0, f32);
    Var rows = zeros({p.m, 1}, f32);
    for (const Value& k : range(p.first_step * depth_of_step, a.dim(2), depth_of_step)) {
      const Value left = load(a.window({p.m, depth_of_step}, {block(2), block(0) * p.m, k}));
      acc = mma(left, b.window({depth_of_step, p.n}, {k, block(1) * p.n}), acc);
      if (p.has_second_sum) rows += sum(cast(left, f32), 1, keep_dims);
    }
    const Value total = p.has_second_sum ? acc + rows : Value(acc);
    if (p.start == Product::old_result)
      store(own, total);
    else
      atomic_add(own, total, {.order = Order::relaxed});
  });
}

Numbers small_integers(std::mt19937& engine, int64_t count) {
  Numbers numbers(count);
  for (double& number : numbers) number = static_cast<int>(engine() % 5) - 2;
  return numbers;
}

void check_product(const Kernel& kernel, const Product& p, Device& device, std::mt19937& engine,
                   std::array<int64_t, 4> sizes) {
  const auto [batches, rows, columns, depth] = sizes;
  const Numbers a = small_integers(engine, batches * rows * depth),
                b = small_integers(engine, depth * columns),
                c = small_integers(engine, batches * rows * columns);
  Numbers expected = c;
  for (int64_t row = 0; row < batches * rows; ++row)
    for (int64_t k = p.first_step * depth_of_step; k < depth; ++k)
      for (int64_t j = 0; j < columns; ++j)
        expected[row * columns + j] += a[row * depth + k] * (b[k * columns + j] + p.has_second_sum);
  for (double& number : expected) number += p.start == Product::three ? 3 : 0;
  const Array left(device, f16, {batches, rows, depth}, a), right(device, f16, {depth, columns}, b),
      sums(device, f32, {batches, rows, columns}, c);
  run(kernel, device, left, right, sums);
  CHECK((sums.doubles() == expected));
}

std::string decisions_for(const Kernel& kernel, const std::string& target) {
  const Argument a = row_major(nullptr, f16, {2, 200, 328}),
                 b = row_major(nullptr, f16, {328, 136}),
                 c = row_major(nullptr, f32, {2, 200, 136});
  return decisions_of(kernel, call_with(a, b, c), target);
}

TEST_CASE("random schedules with stream_k give the host's products") {
  const char* wanted = std::getenv("KILN_RANDOM_SCHEDULES");
  for (int seed = 0; seed < (wanted ? std::stoi(wanted) : 18); ++seed) {
    std::mt19937 engine(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(engine() % end); };
    const std::string target =
        std::array{"sm_90a", "sm_90a", "sm_100a", "sm_90a", "sm_120a"}[seed % 5];
    const int64_t m = 64 << below(2);
    const Product p{m,
                    64 << below(2),
                    m == 128 && below(3) > 0 ? 8 : 4,
                    static_cast<Product::Start>(below(3)),
                    below(4) == 0,
                    below(4) / 3};
    const auto draw = [&] {
      Configuration choices{{"schedule_stream_k", 1}};
      for (const std::string field : {"pairs", "alternate", "split", "overlap", "lag1"})
        if (below(2) > 0) choices.push_back({"schedule_" + field, below(3) > 0});
      return choices;
    };
    Kernel kernel = jit(add_product, p);
    std::string decisions;
    kernel = kernel.with(draw_schedule(
        kernel, draw, [&](const Kernel& k) { decisions = decisions_for(k, target); }));
    INFO("seed " << seed << "\n" << decisions);
    CHECK_THAT(decisions, ContainsSubstring("share the iterations of the last wave"));
    for (int call = 0; call < 2; ++call) {
      const int sms = static_cast<int>(2 + 2 * below(4));
      const std::array sizes{1 + below(2), 1 + below(3 * p.m), 8 + 8 * below(2 * p.n / 8),
                             8 + 8 * below(call == 0 ? 32 : 160)};
      CAPTURE(sms, sizes);
      check_product(kernel, p, *make_simulator({.target = target, .sms = sms}), engine, sizes);
    }
    if (has_gpu() && gpu().target() == target)
      check_product(kernel, p, gpu(), engine, {3, 5 * p.m + 1, 8 * p.n + 8, 1096});
  }
}

TEST_CASE("stream_k takes any count of tiles, and loops of no or one iteration") {
  std::mt19937 engine(1);
  const Product p{.start = Product::three, .first_step = 1};
  const Kernel kernel = jit(add_product, p).with({{"schedule_stream_k", 1}});
  const std::unique_ptr<Device> device = make_simulator({.target = "sm_90a", .sms = 4});
  for (int64_t tiles = 0; tiles <= 9; ++tiles)
    for (const int64_t depth : {8, 72, 648}) {
      CAPTURE(tiles, depth);
      check_product(kernel, p, *device, engine, {1, tiles * p.m, 8, depth});
    }
}

TEST_CASE("the tuner tries stream_k, unless kernels are to be batch invariant") {
  const auto streamed_trials = [] {
    const Tuning tuning =
        tune(jit(add_product, Product{}), simulator(),
             call_with(row_major(nullptr, f16, {1, 64, 584}), row_major(nullptr, f16, {584, 64}),
                       row_major(nullptr, f32, {1, 64, 64})));
    return std::ranges::count_if(tuning.trials, [](const Trial& trial) {
      return describe(trial.configuration).find("stream_k=1") != std::string::npos &&
             trial.outcome == Trial::Outcome::right;
    });
  };
  CHECK(streamed_trials() == 1);
  setenv("KILN_BATCH_INVARIANT", "1", 1);
  CHECK(streamed_trials() == 0);
  unsetenv("KILN_BATCH_INVARIANT");
}

TEST_CASE("stream_k is refused with the cause") {
  const Kernel kernel = jit(add_product, Product{.start = Product::old_result});
  const auto with = [&](const std::string& field, int value) {
    return decisions_for(kernel.with({{"schedule_stream_k", 1}, {"schedule_" + field, value}}),
                         "sm_90a");
  };
  CHECK_THROWS_WITH(with("persistent", 0), ContainsSubstring("needs persistent"));
  CHECK_THROWS_WITH(with("pairs", 1), ContainsSubstring("a tensor that the launch writes"));
  const Kernel uneven = jit([](Tensor a, Tensor b, Tensor c) {
    launch({.grid = 4}, [&] {
      Var acc = zeros({64, 64}, f32);
      for (const Value& k : range(block()))
        acc = mma(a.tile({64, 64}, {0, 0, k}), b.tile({64, 64}, {k, 0}), acc);
      store(c.tile({64, 64}, {0, block(), 0}), acc);
    });
  });
  CHECK_THROWS_WITH(decisions_for(uneven.with({{"schedule_stream_k", 1}}), "sm_90a"),
                    ContainsSubstring("does not know the loop's length"));
}

}  // namespace
}  // namespace kiln
