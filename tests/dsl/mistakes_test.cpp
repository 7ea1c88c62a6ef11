#include <catch2/matchers/catch_matchers_string.hpp>

#include "runtime/sim/simulator.h"
#include "tests/dsl/support.h"

namespace kiln::test {

using Catch::Matchers::ContainsSubstring;
using X = const Tensor&;

static_assert(!std::is_constructible_v<bool, Value>, "`if (value)` must not compile");
static_assert(!std::is_assignable_v<Tensor, Tensor>, "`y[i] = x[i]` must not compile");
static_assert(!std::is_assignable_v<Value, Value>);
static_assert(!std::is_constructible_v<bool, Var> && !std::is_copy_constructible_v<Var>);

TEST_CASE("C++ that would be mistraced is refused at its line") {
  check_mistake("declare it as a Var", 2, [](X x) {
    Value total = 0;
    for (Value i : range(x.dim(0))) total = total + i;
  });
  check_mistake("declare it as a Var", 2, [](X x) {
    Value sign = 1;
    for (auto _ : when(x.dim(0) > 1)) sign = -1;
  });
  check_mistake("a Tensor from outside", 2, [](X x) {
    Tensor row = x[0];
    for (auto _ : when(x.dim(0) > 1)) row = x[1];
  });
  check_mistake("governs nothing", 1, [](X x) {
    when(x.dim(0) > 9);
    store(x[0][0], 0);
  });
  check_mistake("which has ended", 3, [](X x) {
    Values kept;
    for (Value i : range(x.dim(0))) kept.push_back(load(x[i][0]));
    store(x[0][0], kept[0]);
  });
  check_mistake("use leave_if", 1, [](X x) {
    for (Value i : range(x.dim(0))) {
      store(x[i][0], 0);
      break;
    }
  });
  check_mistake("`return`", 1, [](X x) {
    for (auto _ : when(x.dim(0) > 1)) return;
    store(x[0][0], 0);
  });
  check_mistake("changes a C++ variable", 2, [](X x) {
    int phase = 0;
    for (Value i : range(x.dim(0))) {
      store(x[i][0], phase);
      phase ^= 1;
    }
  });
  check_mistake("never ends", 1, [](X x) {
    for (auto _ : loop()) store(x[0][0], 0);
  });
  check_mistake("must follow a `when`", 1, [](X x) {
    for (auto _ : otherwise()) store(x[0][0], 0);
  });
  check_mistake("inside a `range`", 0, [](X x) { leave_if(x.dim(0) > 1); });
  check_mistake("only some get here", 1, [](X x) {
    for (auto _ : when(thread() == 0)) store(x.tile({8}, {0, 0}), 1);
  });
}

TEST_CASE("wrong shapes and types are refused at their line") {
  check_mistake("i32[3] and i32[4]", 0, [](X) { arange(3) + arange(4); });
  check_mistake("cannot become", 0, [](X) { reshape(arange(6), {4, -1}); });
  check_mistake("no axis 2", 0, [](X) { sum(arange(6), 2); });
  check_mistake("not all on axis", 0, [](X) { slice(arange(6), 0, 4, 3); });
  check_mistake("cannot become", 0, [](X) { squeeze(arange(6), 0); });
  check_mistake("[8,4] by [8,4]", 0, [](X) { mma(zeros({8, 4}, f32), zeros({8, 4}, f32)); });
  check_mistake("needs integers", 0, [](X) { zeros({2}, f32) << 1; });
  check_mistake("division by zero", 0, [](X) { arange(2) / 0; });
  check_mistake("scalar condition", 0, [](X) { when(arange(2) > 0).begin(); });
  check_mistake("constant extents", 0, [](X x) { load(x); });
  check_mistake("cast(value, f32)", 0, [](X x) { store(x[0][0], zeros({}, f64)); });
  check_mistake("cannot hold 5000000000", 0, [](X x) { store(x.view(i32)[0][0], 5000000000); });
  check_mistake("does not broadcast", 0, [](X x) { store(x.tile({8}, {0, 0}), ones({3}, f32)); });
  check_mistake("32 and 64-bit integers", 0, [](X x) { atomic_or(x[0][0], 1); });
  check_mistake("host knows", 0, [](X x) { choose(load(x[0][0]) > 0); });
  check_mistake("outside a launch", 0, [](X) { output({1}, f32); });
  check_mistake("first value fixes", 2, [](X) {
    Var scalar = 0;
    scalar = arange(4);
  });
}

TEST_CASE("a C++ variable that changes in a traced loop is refused with no simulator too") {
  const Kernel kernel = jit([](Tensor x) {
    launch({}, [&] {
      for (int phase = 0; const Value& i : range(x.dim(0))) store(x[i], phase++);
    });
  });
  const TensorView x = row_major(nullptr, i32, {4});
  CHECK_THROWS_WITH(kernel.outputs("sm_90a", call_with(x)), ContainsSubstring("C++ variable"));
}

TEST_CASE("a function returns its outputs in their order, or is refused") {
  struct Bounds {
    Tensor low, high;
  };
  const auto outcome = [](auto give) -> std::string {
    const Kernel kernel = jit([=](Tensor x) {
      const Tensor low = output(x.shape(), f32), high = output(x.shape(), f32);
      return give(x, low, high);
    });
    try {
      return std::to_string(
          kernel.outputs("sm_90a", call_with(row_major(nullptr, f32, {2, 2}))).size());
    } catch (const Error& error) {
      return error.what();
    }
  };
  CHECK(outcome([](X, X low, X high) { return std::pair(low, high); }) == "2");
  CHECK(outcome([](X, X low, X high) { return Bounds{low, high.transpose().transpose()}; }) == "2");
  CHECK(outcome([](X, X low, X high) {
          return std::tuple(low, std::optional(high), std::optional<Tensor>());
        }) == "2");
  const auto swapped = ContainsSubstring("returns output 1 in the place of output 0");
  CHECK_THAT(outcome([](X, X low, X high) { return std::tuple(high, low); }), swapped);
  CHECK_THAT(outcome([](X, X low, X high) { return std::vector{high, low}; }), swapped);
  CHECK_THAT(outcome([](X, X low, X high) { return Bounds{high, low}; }), swapped);
  CHECK_THAT(outcome([](X x, X, X) { return x; }),
             ContainsSubstring("mistakes_test.cpp:") && ContainsSubstring("the input 'arg0'"));
  CHECK_THAT(outcome([](X, X low, X) { return low; }),
             ContainsSubstring("nothing in the place of output 1"));
  CHECK_THAT(outcome([](X, X low, X high) { return std::array{low, high.transpose()}; }),
             ContainsSubstring("a view of output 1"));
  CHECK_THAT(outcome([](X x, X, X) { return x.dim(0); }), ContainsSubstring("no tensor"));
}

TEST_CASE("an output that Kiln made and the kernel left unwritten is a finding") {
  const auto finding = [](int grid, int launches, bool adds) -> std::string {
    const Kernel kernel = jit([=] {
      const Tensor done = output({}, i32), y = output({3, 5}, i32);
      launch({}, [&] { store(done, 1); });
      for (int first = 0; first < launches; ++first)
        launch({.grid = grid}, [&] {
          const Tensor part = y.flatten().tile({4}, {block() + first * grid});
          adds ? static_cast<void>(atomic_add(part, 1)) : store(part, 1);
        });
    });
    try {
      run(kernel, simulator_for("sm_90a"));
      return "none";
    } catch (const Error& error) {
      CHECK(error.kind() == Error::Kind::finding);
      return error.what();
    }
  };
  CHECK(finding(4, 1, false) == "none");
  CHECK(finding(2, 2, false) == "none");
  CHECK(finding(3, 1, false).starts_with("uninitialized: the kernel never writes output 1[2,2]"));
  CHECK_THAT(finding(0, 1, false), ContainsSubstring("output 1[0,0]"));
  CHECK_THAT(finding(4, 0, false), ContainsSubstring("output 1[0,0]"));
  CHECK(finding(4, 1, true).starts_with("uninitialized"));
}

TEST_CASE("a constant that its parameter cannot hold is refused") {
  const Kernel fill = jit([](int value) {
    Tensor y = output({1}, i64);
    launch({1}, [=] { store(y.tile({1}, {0}), value); });
    return y;
  });
  CHECK(download(run(fill, simulator_for("sm_90a"), -7)[0]).values == Numbers{-7});
  CHECK_THROWS_WITH(run(fill, simulator_for("sm_90a"), int64_t{1} << 32),
                    ContainsSubstring("is 4294967296, but its type holds"));
}

TEST_CASE("what is past a limit is refused at its line") {
  check_mistake("past the limits", 0, [](X) { zeros({1 << 20, 1 << 20}, f32); });
  check_mistake("past the limits", 0, [](X x) { load(x.tile({1024, 1024}, {0, 0})); });
  check_mistake("past the limits", 0, [](X) { zeros(Shape(17, 1), f32); });
  check_mistake("shared memory", 0, [](X) { shared({1024, 1024}, f32); });
  check_mistake("registers", 1,
                [](X x) { store(x.tile({512, 512}, {0, 0}), load(x.tile({512, 512}, {1, 0}))); });
  check_mistake("nested more than", 2, [](X x) {
    const std::function<void()> nest = [&] {
      for (auto _ : range(x.dim(0))) nest();
    };
    nest();
  });
}

TEST_CASE("a first call that breaks a requirement compiles nothing") {
  const Kernel kernel = jit([](Tensor x) {
    require(x.dim(0) % 2 == 0, "x has an odd length");
    launch({}, [&] { store(x[0], 1); });
  });
  const auto device = make_simulator();
  CHECK_THROWS_WITH(run(kernel, *device, Array(*device, f32, {3})),
                    ContainsSubstring("x has an odd length\n  arg0 is f32[3]"));
  CHECK(kernel.known_variants().empty());
}

}  // namespace kiln::test
