// No schedule changes a result. KILN_RANDOM_SCHEDULES sets how many random loops are tried.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <numbers>
#include <random>

#include "compiler/inspect.h"
#include "dsl/kiln.h"
#include "dsl/online_softmax.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"
#include "runtime/tune.h"
#include "tests/compiler/passes/decisions.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<double>;

constexpr int64_t side = 64, heads = 3, most_steps = 4, keys = most_steps * side - 8;

/// A loop like attention's, on small integers, so that every sum is exact.
struct Recipe {
  enum Third : uint8_t { none, shares_stage, chained, accumulates };

  int64_t rows = 128;
  bool uneven = false, masks = false, biased = false, rescales = false, skips = false;
  Third third = none;
  bool has_residual = false;  ///< From v, so that its tile may go through one of the loop's rings.
  std::array<int, 2> marks{-1, -1};
  std::array<int, 4> roles{};  ///< Of the two products, of the weights and of the keys.

  template <class Number>
  Number steps_of(const Number& tile, const Number& head, const Number& steps) const {
    return uneven ? (tile + head + steps) % (most_steps + 1) : steps;
  }
};

void traced(Tensor q, Tensor k, Tensor v, Tensor bias, Scalar<i32> steps, Recipe recipe) {
  const int64_t m = recipe.rows;
  const Tensor out = output(q.shape(), f32), tops = output({heads, q.dim(1)}, f32);
  const auto marked = [&](size_t index, const Value& product) {
    if (recipe.roles[index] > 0) return in_role(recipe.roles[index], product);
    return index >= 2 || recipe.marks[index] < 0 ? product : lag(recipe.marks[index], product);
  };
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}}, [&] {
    const Value i = block(0), head = block(1), row = i * m + iota({m, 1}, 0);
    const Value queries = load(q.tile({m, side}, {head, i, 0}));
    const Value count = recipe.steps_of<Value>(i, head, steps);
    Var acc = zeros({m, side}, f32), top = zeros({m, 1}, f32), at = 0;
    const auto step = [&](const Value& j) {
      const auto fetch = [&](const Tensor& x) {
        return load(x.window({side, side}, {head, at, 0}));
      };
      const Value key = marked(3, fetch(k));
      Var s = marked(0, mma(queries, transpose(key)));
      for (auto _ : when(recipe.masks ? j % 2 == 1 : false))
        s = where((row + j + iota({1, side}, 1)) % 3 == 0, s, 0);
      if (recipe.biased) s += load(bias.window({side}, {at}));
      top = maximum(top - 1, max(s, 1, keep_dims));
      const Value p = marked(2, cast(clamp(s - top + 9, -2, 2), f16));
      if (recipe.rescales) acc *= where(top > 20, cast(-1, f32), 1);
      if (recipe.third == Recipe::chained) {
        const Value t = marked(1, mma(p, fetch(v)));
        acc = mma(cast(clamp(t, -3, 3), f16), load(v.tile({side, side}, {0, j, 0})), acc);
      } else {
        acc = marked(1, mma(p, fetch(v), acc));
      }
      if (recipe.third == Recipe::shares_stage) acc = mma(p, key, acc);
      if (recipe.third == Recipe::accumulates)
        acc = mma(p, load(v.tile({side, side}, {0, j, 0})), acc);
    };
    for (const Value& j : range(count)) {
      for (auto _ : when(recipe.skips ? load(bias[j + head]) >= 0 : true)) step(j);
      at += side;
    }
    if (recipe.has_residual) acc += cast(load(v.tile({m, side}, {head, i, 0})), f32);
    store(out.tile({m, side}, {head, i, 0}), acc);
    store(tops.tile({m}, {head, i}), reshape(top, {m}));
  });
}

struct Problem {
  explicit Problem(std::mt19937& engine, int64_t queries) : length(queries) {
    for (auto [numbers, count] : {std::pair(&q, heads * length * side),
                                  {&k, heads * keys * side},
                                  {&v, heads * keys * side},
                                  {&bias, keys}})
      for (int64_t i = 0; i < count; ++i) numbers->push_back(static_cast<int>(engine() % 5) - 2);
  }

  /// Adds `weights` times the rows of step `j` to `sum`.
  static void add_product(const Numbers& weights, const Numbers& x, int64_t head, int64_t j,
                          double* sum) {
    for (int64_t key = j * side; key < std::min(keys, (j + 1) * side); ++key)
      for (int64_t c = 0; c < side; ++c)
        sum[c] += weights[key % side] * x[(head * keys + key) * side + c];
  }

  Numbers scores(const Recipe& recipe, int64_t head, int64_t row, int64_t j) const {
    Numbers s(side);
    for (int64_t key = j * side; key < std::min(keys, (j + 1) * side); ++key) {
      const bool is_masked = recipe.masks && j % 2 == 1 && (row + j + key % side) % 3 != 0;
      for (int64_t c = 0; c < side && !is_masked; ++c)
        s[key % side] += q[(head * length + row) * side + c] * k[(head * keys + key) * side + c];
      if (recipe.biased) s[key % side] += bias[key];
    }
    return s;
  }

  std::array<Numbers, 2> expected(const Recipe& recipe, int64_t steps) const {
    Numbers out(q.size()), tops(heads * length);
    for (int64_t index = 0; index < heads * length; ++index) {
      const int64_t head = index / length, row = index % length;
      double *acc = &out[index * side], &top = tops[index];
      for (int64_t j = 0; j < recipe.steps_of(row / recipe.rows, head, steps); ++j) {
        if (recipe.skips && bias[j + head] < 0) continue;
        Numbers p = scores(recipe, head, row, j), t(side);
        top = std::max(top - 1, std::ranges::max(p));
        for (double& x : p) x = std::clamp(x - top + 9, -2., 2.);
        for (int64_t c = 0; c < side && recipe.rescales && top > 20; ++c) acc[c] = -acc[c];
        add_product(p, v, head, j, recipe.third == Recipe::chained ? t.data() : acc);
        for (double& x : t) x = std::clamp(x, -3., 3.);
        if (recipe.third == Recipe::shares_stage) add_product(p, k, head, j, acc);
        if (recipe.third >= Recipe::chained)
          add_product(recipe.third == Recipe::chained ? t : p, v, 0, j, acc);
      }
      for (int64_t c = 0; c < side && recipe.has_residual && row < keys; ++c)
        acc[c] += v[(head * keys + row) * side + c];
    }
    return {out, tops};
  }

  void check(const Kernel& kernel, const Recipe& recipe, int64_t steps,
             const std::string& target = "sm_90a") const {
    const std::unique_ptr<Device> simulated = make_simulator({.target = target, .sms = 2});
    std::vector<Device*> devices{simulated.get()};
    if (has_gpu() && gpu().target() == simulated->target()) devices.push_back(&gpu());
    const std::array<Numbers, 2> wanted = expected(recipe, steps);
    for (Device* device : devices) {
      const Array qs(*device, f16, {heads, length, side}, q),
          ks(*device, f16, {heads, keys, side}, k), vs(*device, f16, {heads, keys, side}, v),
          biases(*device, f32, {keys}, bias);
      const std::vector<Array> results = run(kernel, *device, qs, ks, vs, biases, steps);
      for (const size_t i : {0, 1}) CHECK((results[i].doubles() == wanted[i]));
    }
  }

  int64_t length;
  Numbers q, k, v, bias;
};

template <class Use>
auto with_example(const Use& use) {
  const Array q(simulator(), f16, {heads, 200, side}), k(simulator(), f16, {heads, keys, side}),
      bias(simulator(), f32, {keys});
  return use(call_with(q, k, k, bias, 3));
}

std::string explained(const Kernel& kernel, const std::string& target = "sm_90a") {
  return with_example([&](const Call& call) { return decisions_of(kernel, call, target); });
}

TEST_CASE("random schedules of random loops give the host's results") {
  const char* wanted = std::getenv("KILN_RANDOM_SCHEDULES");
  for (int seed = 0; seed < (wanted ? std::stoi(wanted) : 36); ++seed) {
    std::mt19937 engine(seed);
    const auto flip = [&] { return engine() % 2 == 0; };
    const bool in_tensor_memory = seed % 3 == 2;
    const std::string target = in_tensor_memory ? "sm_100a" : "sm_90a";
    const Recipe recipe{(in_tensor_memory ? std::array{64, 128, 256, 256}
                                          : std::array{64, 128, 128, 192})[engine() % 4],
                        flip(),
                        flip(),
                        flip(),
                        flip(),
                        flip(),
                        static_cast<Recipe::Third>(engine() % 4),
                        seed % 2 == 1};
    const Problem problem(engine, static_cast<int64_t>(1 + engine() % (3 * recipe.rows)));
    Kernel kernel = jit(traced, recipe);
    const auto draw = [&] {
      Configuration choices;
      for (const std::string field :
           {"persistent", "pairs", "alternate", "split", "hold", "overlap", "turns"})
        if (engine() % 3 > 0) choices.push_back({"schedule_" + field, engine() % 3 > 0});
      if (flip()) choices.push_back({"schedule_occupancy", flip() ? 2 : 0});
      for (const std::string field : {"lag1", "lag2", "lag3"})
        if (flip())
          choices.push_back({"schedule_" + field, static_cast<int64_t>(engine() % 4 % 3)});
      return choices;
    };
    const Configuration choices = draw_schedule(
        kernel, draw, [&](const Kernel& k) { explained(k, target); },
        ContainsSubstring("cannot hold") || ContainsSubstring("a lag of"));
    kernel = kernel.with(choices);
    INFO("seed " << seed << ": " << describe(choices) << "\n" << explained(kernel, target));
    for (const int64_t steps : {static_cast<int64_t>(engine() % 3), most_steps - seed % 2})
      problem.check(kernel, recipe, steps, target);
  }
}

TEST_CASE("random roles for a random loop's values give the host's results") {
  for (int seed = 0; seed < 24; ++seed) {
    std::mt19937 engine(seed);
    const auto flip = [&] { return engine() % 2 == 0; };
    Recipe recipe{
        64, flip(), flip(), flip(), flip(), flip(), static_cast<Recipe::Third>(engine() % 4)};
    for (int& role : recipe.roles) role = static_cast<int>(engine() % 4 % 3);
    recipe.roles[seed % 4] = 1;
    const Kernel kernel = jit(traced, recipe);
    INFO("seed " << seed << "\n" << explained(kernel));
    CHECK_THAT(explained(kernel), ContainsSubstring("passed from role"));
    const Problem problem(engine, 70);
    for (const int64_t steps : {static_cast<int64_t>(seed % 2), most_steps})
      problem.check(kernel, recipe, steps);
  }
}

TEST_CASE("roles that multiply by the same tile share its stages, and one producer") {
  const Recipe recipe{.rows = 64, .third = Recipe::shares_stage, .roles = {1, 0, 0, 0}};
  const Kernel kernel = jit(traced, recipe);
  CHECK_THAT(explained(kernel), ContainsSubstring("two consumers of 4 warps and a producer of 4"));
  std::mt19937 engine(1);
  for (const int64_t steps : {int64_t{0}, int64_t{1}, most_steps})
    Problem(engine, 70).check(kernel, recipe, steps);
}

TEST_CASE("a loop like attention's gets split consumers, whose second product lags") {
  const Kernel kernel = jit(traced, Recipe{.rescales = true});
  CHECK_THAT(explained(kernel), ContainsSubstring("persistent=1") && ContainsSubstring("split=1") &&
                                    ContainsSubstring("overlap=1 turns=1 lag2=1"));
  CHECK(with_example([&](const Call& call) {
          return kernel.variant("sm_90a", call)->warnings;
        }).empty());
}

TEST_CASE("in tensor memory it gets the same schedule, and its sums are scaled in place") {
  const Recipe recipe{.rows = 256, .rescales = true};
  const Kernel kernel = jit(traced, recipe);
  CHECK_THAT(explained(kernel, "sm_100a"), ContainsSubstring("split=1 overlap=1 turns=1 lag2=1") &&
                                               ContainsSubstring("stays in tensor memory"));
  std::mt19937 engine(1);
  for (const int64_t steps : {int64_t{0}, int64_t{1}, most_steps})
    Problem(engine, 300).check(kernel, recipe, steps, "sm_100a");
}

TEST_CASE("a left operand in registers outlasts another product of its shape") {
  std::mt19937 engine(1);
  const Kernel kernel = jit(traced, Recipe{}).with({{"schedule_hold", 1}, {"schedule_lag2", 0}});
  // Only a GPU shows the assembler's mistake, so the guard against it is looked for too.
  CHECK_THAT(with_example([&](const Call& call) { return kernel.variant("sm_90a", call)->ptx; }),
             ContainsSubstring("nanosleep.u32 %r"));
  Problem(engine, 130).check(kernel, {}, most_steps);
}

TEST_CASE("with no producer, a left operand leaves the registers only if they are short") {
  const auto kept = ContainsSubstring("operand kept in shared memory");
  CHECK_THAT(explained(jit(traced, Recipe{}), "sm_80"), !kept);
  CHECK_THAT(explained(jit(traced, Recipe{.rows = 768}), "sm_80"), kept);
}

TEST_CASE("an accumulator stays in tensor memory though its left operand is computed") {
  const std::vector<std::string> all = detail::pass_names();
  const std::string ir = detail::run_passes(
      with_example([](const Call& call) { return jit(traced, Recipe{}).ir("sm_100a", call); }), "",
      std::span(all.begin(), std::ranges::find(all, "choose-storage")), false);
  // The loop ends between the last product and the load of its result.
  const size_t product = ir.rfind("kiln.tmem_mma"), load = ir.rfind("kiln.tmem_load");
  const auto depth = [&](size_t at) {
    const size_t line = ir.rfind('\n', at);
    return ir.find_first_not_of(' ', line + 1) - line;
  };
  CHECK(load > product);
  CHECK(depth(load) < depth(product));
}

TEST_CASE("the tuner takes a few large rounding errors for right, but not many") {
  const Kernel kernel = jit([](Tensor x) {
    const int64_t period = tunable("period", {0, 8192, 64});
    Tensor y = output(x.shape(), bf16);
    launch({.grid = cdiv(x.dim(0), 1024)}, [&] {
      const Value i = block() * 1024 + iota({1024}, 0);
      const Value value = where(i % std::max<int64_t>(period, 1) == 1, cast(1.0625, f32), 1);
      store(y.tile({1024}, {block()}), cast(value, bf16));
    });
    return y;
  });
  const Tuning tuning = tune(kernel, simulator(), call_with(row_major(nullptr, bf16, {32768})));
  CHECK(tuning.trials[1].outcome == Trial::Outcome::right);
  CHECK(tuning.trials[2].outcome == Trial::Outcome::wrong);
}

TEST_CASE("marks are followed, however few the iterations") {
  std::mt19937 engine(1);
  const Recipe recipe{.third = Recipe::chained, .marks = {0, 3}};
  const Kernel kernel = jit(traced, recipe);
  CHECK_THAT(explained(kernel), ContainsSubstring("lag2=3 lag3=3"));
  const Problem problem(engine, 130);
  for (int64_t steps = 0; steps <= most_steps; ++steps) problem.check(kernel, recipe, steps);
}

TEST_CASE("marks and settings that cannot hold are refused with the cause") {
  const auto refusal = [](const std::string& cause) {
    return Catch::Matchers::Matches(".*schedules_test.cpp:[0-9]+: .*" + cause + "[^]*");
  };
  for (const char* target : {"sm_80", "sm_90a"})
    CHECK_THROWS_WITH(explained(jit(traced, Recipe{.marks = {1, 0}}), target),
                      refusal("before a result that it needs"));
  CHECK_THROWS_WITH(explained(jit(traced, Recipe{.rows = 256, .marks = {0, 5}})),
                    refusal("registers in each thread"));
  CHECK_THROWS_WITH(explained(jit(traced, Recipe{.marks = {0, 8}})), refusal("0 to 7 iterations"));
  CHECK_THROWS_WITH(explained(jit(traced, Recipe{.rows = 256, .roles = {0, 1}})),
                    refusal("2 roles of 16 warps leave room"));
  CHECK_THROWS_WITH(explained(jit(traced, Recipe{.roles = {4}})), refusal("from 0 to 3"));
  const Kernel kernel = jit(traced, Recipe{.rows = 64, .uneven = true});
  CHECK_THROWS_WITH(explained(kernel.with({{"schedule_parts", 2}})),
                    refusal("(no single loop|than add to it)"));
  CHECK_THROWS_WITH(explained(kernel.with({{"schedule_split", 1}})), refusal("no two warpgroups"));
  CHECK_THROWS_WITH(explained(kernel.with({{"schedule_pairs", 1}})), refusal("share an operand"));
  CHECK_THROWS_WITH(explained(kernel.with({{"schedule_lag3", 1}})), refusal("fewer products"));
  CHECK_THROWS_WITH(explained(kernel.with({{"schedule_turn", 1}})), refusal("has no 'turn'"));
  CHECK_THROWS_WITH(explained(kernel.with({{"schedule_hold", 2}})), refusal("from 0 to 1"));
}

TEST_CASE("the tuner tries the next best schedules of a kernel that has no tunable") {
  const Kernel kernel = jit(traced, Recipe{});
  const Tuning tuning =
      with_example([&](const Call& call) { return tune(kernel, simulator(), call); });
  REQUIRE(tuning.trials.size() >= 4);
  CHECK(tuning.trials.front().configuration.empty());
  for (const Trial& trial : std::span(tuning.trials).subspan(1)) {
    CHECK(trial.outcome == Trial::Outcome::right);
    CHECK_THAT(describe(trial.configuration), ContainsSubstring("schedule_lag2="));
  }
}

/// The log of the sum of 2 to the power of each row of a b.
Tensor log_sums(Tensor a, Tensor b, int64_t rows, int warps) {
  Tensor sums = output({a.dim(0), 1}, f32);
  launch({.grid = cdiv(a.dim(0), rows), .warps = warps}, [&] {
    OnlineSoftmax softmax(rows, {});
    for (const Value& j : range(b.dim(1) / side)) {
      const Value logits = mma(a.tile({rows, side}, {block(), 0}), b.tile({side, side}, {0, j}));
      softmax.make_room_quickly(logits);
      softmax.weigh(logits);
    }
    store(sums.tile({rows, 1}, {block(), 0}), softmax.log_sum_exp());
  });
  return sums;
}

TEST_CASE("a row rises in all the warps that hold it, when one logit in one of them is large") {
  constexpr int64_t rows = 128, columns = 4 * side;
  Numbers a(rows * side), b(side * columns);
  for (const int64_t row : {5, 70}) a[row * side + row % side] = 20;
  b[5 * columns + 2 * side + 1] = b[6 * columns + 4 * side - 1] = 10;
  for (const char* target : {"sm_80", "sm_90a"}) {
    const std::unique_ptr<Device> device = make_simulator({.target = target});
    const Array left(*device, f16, {rows, side}, a), right(*device, f16, {side, columns}, b);
    for (const auto [height, warps] : {std::pair(128, 8), {64, 8}, {64, 4}}) {
      const Numbers sums = run(jit(log_sums, height, warps), *device, left, right)[0].doubles();
      for (int64_t row = 0; row < rows; ++row)
        CHECK(std::abs(sums[row] / std::numbers::ln2 - (row == 5 || row == 70 ? 200 : 8)) < 1e-3);
    }
  }
}

void multiply_by_tiles(Tensor a, Tensor b, Tensor c, int64_t m, int64_t n) {
  launch({.grid = {cdiv(c.dim(1), m), cdiv(c.dim(2), n), c.dim(0)}}, [&] {
    Var acc = zeros({m, n}, f32);
    for (const Value& k : range(cdiv(a.dim(2), side)))
      acc = mma(a.tile({m, side}, {block(2), block(0), k}), b.tile({side, n}, {k, block(1)}), acc);
    // A tile that ran twice would count twice.
    atomic_add(c.tile({m, n}, {block(2), block(0), block(1)}), acc, {.order = Order::relaxed});
  });
}

TEST_CASE("wide products assemble, however few registers their block starts with") {
  const Kernel kernel = jit([](Tensor a, Tensor b, int n, int warps, int occupancy) {
    Tensor c = output({a.dim(0), n}, f16);
    const int m = 16 * warps;
    launch({.grid = cdiv(a.dim(0), m), .warps = warps, .occupancy = occupancy}, [&] {
      Var acc = zeros({m, n}, f32);
      for (const Value& k : range(cdiv(a.dim(1), 32)))
        acc = mma(a.tile({m, 32}, {block(), k}), b.tile({32, n}, {k, 0}), acc);
      store(c.tile({m, n}, {block(), 0}), cast(acc, f16));
    });
    return c;
  });
  const Array ones(simulator(), f16, {256, 256}, Numbers(size_t{256} * 256, 1));
  for (const auto [n, warps, occupancy] : {std::array{160, 8, 0}, {160, 16, 0}, {256, 4, 2}})
    CHECK(run(kernel, simulator(), ones, ones, n, warps, occupancy)[0].doubles() ==
          Numbers(size_t{256} * n, 256));
}

/// 3 + a b + a b times a scale for each row and step.
Tensor scaled_twice(Tensor a, Tensor b, Tensor scales, bool is_scaled) {
  Tensor c = output({a.dim(0), side}, f32);
  launch({.grid = cdiv(a.dim(0), side)}, [&] {
    Var acc = full({side, side}, 3, f32);
    for (const Value& k : range(0, a.dim(1), side)) {
      const auto left = [&] { return a.window({side, side}, {block() * side, k}); };
      acc = mma(left(), b.window({side, side}, {k, 0}), acc);
      const Tensor other = b.window({side, side}, {k, side});
      acc = is_scaled ? acc + mma(left(), other) *
                                  load(scales.window({side, 1}, {block() * side, k / side}))
                      : mma(left(), other, acc);
    }
    store(c.tile({side, side}, {block(), 0}), acc);
  });
  return c;
}

TEST_CASE("any number of parts gives a loop's sum, and a chain of products runs on") {
  std::mt19937 engine(1);
  const auto draw = [&](int64_t count) {
    Numbers numbers(count);
    for (double& number : numbers) number = static_cast<int>(engine() % 5) - 2;
    return numbers;
  };
  Device& device = has_gpu() && gpu().target() == "sm_90a" ? gpu() : simulator();
  for (const int64_t depth : {8, 328}) {
    const int64_t rows = 70, steps = 7;
    const Numbers a = draw(rows * depth), b = draw(depth * 2 * side), scales = draw(rows * steps);
    const Array left(device, f16, {rows, depth}, a), right(device, f16, {depth, 2 * side}, b),
        factors(device, f32, {rows, steps}, scales);
    for (const bool is_scaled : {false, true}) {
      Numbers expected(rows * side, 3);
      for (int64_t i = 0; i < rows * side; ++i)
        for (int64_t k = 0; k < depth; ++k)
          expected[i] +=
              a[i / side * depth + k] * (b[k * 2 * side + i % side] +
                                         b[(2 * k + 1) * side + i % side] *
                                             (is_scaled ? scales[i / side * steps + k / side] : 1));
      const Kernel kernel = jit(scaled_twice, is_scaled);
      for (const int parts : {0, 2, 5})
        CHECK(run(kernel.with({{"schedule_parts", parts}}), device, left, right, factors)[0]
                  .doubles() == expected);
      if (is_scaled) continue;
      const std::string ptx = kernel.variant("sm_90a", call_with(left, right, factors))->ptx;
      CHECK_THAT(ptx, ContainsSubstring("wgmma.wait_group.sync.aligned \t2"));
    }
  }
}

TEST_CASE("persistent pairs do each tile of any grid once") {
  std::mt19937 engine(1);
  for (const auto [m, n] : {std::pair<int64_t, int64_t>(64, 128), {128, 64}}) {
    const Kernel kernel = jit(multiply_by_tiles, m, n);
    for (const auto [batches, rows, columns] :
         {std::array<int64_t, 3>{1, 1, 8}, {3, 130, 136}, {1, 1100, 136}, {1, 130, 1160}}) {
      const int64_t depth = 72;
      Numbers a(batches * rows * depth), b(depth * columns), expected(batches * rows * columns);
      for (Numbers* numbers : {&a, &b})
        for (double& number : *numbers) number = static_cast<int>(engine() % 5) - 2;
      for (int64_t i = 0; i < std::ssize(expected); ++i)
        for (int64_t k = 0; k < depth; ++k)
          expected[i] += a[i / columns * depth + k] * b[k * columns + i % columns];
      Device& device = has_gpu() && gpu().target() == "sm_90a" ? gpu() : simulator();
      const Array left(device, f16, {batches, rows, depth}, a),
          right(device, f16, {depth, columns}, b);
      const Array sums(device, f32, {batches, rows, columns}, Numbers(expected.size()));
      run(kernel, device, left, right, sums);
      CHECK((sums.doubles() == expected));
      const auto lines =
          detail::explain_decisions(kernel.ir("sm_90a", call_with(left, right, sums)));
      CHECK(std::ranges::any_of(lines, [](const std::string& line) {
        return line.ends_with("multicast to the cluster");
      }));
    }
  }
}

TEST_CASE("a cluster keeps in step whether or not its common tile can be cut among the blocks") {
  const auto multiply = [](Tensor a, Tensor b, int64_t n, int cluster, bool by_hand) {
    Tensor c = output({a.dim(0), n}, f32);
    launch({.grid = a.dim(0) / side, .cluster = cluster}, [&] {
      const auto sum_over = [&](const std::function<Value(const Value&, const Value&)>& step) {
        Var acc = zeros({side, n}, f32);
        for (const Value& k : range(a.dim(1) / side)) acc = step(k, acc);
        store(c.tile({side, n}, {block(), 0}), acc);
      };
      const auto left = [&](const Value& k) { return a.tile({side, side}, {block(), k}); };
      const auto right = [&](const Value& k) { return b.tile({n, side}, {0, k}); };
      if (!by_hand)
        return sum_over([&](const Value& k, const Value& acc) {
          return mma(left(k), transpose(load(right(k))), acc);
        });
      const Pipeline ring = pipeline(2, {shared({n, side}, f16)});
      role({.warps = 4}, [&] {
        sum_over([&](const Value& k, const Value& acc) {
          const Stage stage = ring.consume();
          const Value total = mma(left(k), stage[0].transpose(), acc);
          stage.release();
          return total;
        });
      });
      role({.warps = 1}, [&] {
        for (const Value& k : range(a.dim(1) / side))
          copy(right(k), ring.produce()[0], {.multicast = true});
      });
    });
    return c;
  };
  constexpr int64_t rows = 12 * side, depth = 20 * side;
  const std::unique_ptr<Device> device = make_simulator({.target = "sm_90a"});
  const Array a(*device, f16, {rows, depth}, Numbers(rows * depth, 1)),
      b(*device, f16, {32, depth}, Numbers(32 * depth, 2));
  for (const auto [n, cluster] :
       {std::pair<int64_t, int>(8, 2), {24, 2}, {16, 4}, {32, 3}, {32, 2}})
    for (const bool by_hand : {false, true})
      CHECK(run(jit(multiply, n, cluster, by_hand), *device, a, b)[0].doubles() ==
            Numbers(rows * n, 2 * depth));
}

/// Each step multiplies by both halves of one tile of b, or by the second from the author's buffer.
Tensor by_halves(Tensor a, Tensor b, bool is_staged) {
  Tensor c = output({side, side}, f32);
  launch({}, [&] {
    const Tensor staged = shared({side, side}, f16);
    const Value left = load(a.tile({side, side}, {0, 0}));
    Var acc = zeros({side, side}, f32);
    for (const Value& k : range(b.dim(0) / side)) {
      const Values halves = split(load(b.tile({side, 2 * side}, {k, 0})), 1, 2);
      if (is_staged) store(staged, halves[1]);
      acc = is_staged ? mma(left, staged, acc)
                      : mma(cast(clamp(mma(left, halves[0]), -2, 2), f16), halves[1], acc);
    }
    store(c.tile({side, side}, {0, 0}), acc);
  });
  return c;
}

TEST_CASE("no product outlasts the stage or the buffer that it reads") {
  std::mt19937 engine(2);
  Numbers a(side * side), b(most_steps * side * 2 * side);
  for (Numbers* numbers : {&a, &b})
    for (double& number : *numbers) number = static_cast<int>(engine() % 3) - 1;
  const Array left(simulator(), f16, {side, side}, a),
      right(simulator(), f16, {most_steps * side, 2 * side}, b);
  for (const bool is_staged : {false, true}) {
    Numbers expected(side * side);
    for (int64_t i = 0; i < side; ++i) {
      for (int64_t k = 0; k < most_steps * side; ++k) {
        double first = 0;
        for (int64_t d = 0; d < side; ++d)
          first += a[i * side + d] * b[(k / side * side + d) * 2 * side + k % side];
        const double weight = is_staged ? a[i * side + k % side] : std::clamp(first, -2.0, 2.0);
        for (int64_t j = 0; j < side; ++j)
          expected[i * side + j] += weight * b[(2 * k + 1) * side + j];
      }
    }
    CHECK(run(jit(by_halves, is_staged), simulator(), left, right)[0].doubles() == expected);
  }
}

}  // namespace
}  // namespace kiln
