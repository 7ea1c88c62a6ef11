#include "kiln/tests/language/support.h"

namespace kiln::test {

using X = const Tensor&;

static_assert(!std::is_constructible_v<bool, Value>, "`if (value)` must not compile");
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
  check_mistake("does not broadcast", 0, [](X x) { store(x.tile({8}, {0, 0}), ones({3}, f32)); });
  check_mistake("32 and 64-bit integers", 0, [](X x) { atomic_or(x[0][0], 1); });
  check_mistake("host knows", 0, [](X x) { choose(load(x[0][0]) > 0); });
  check_mistake("outside a launch", 0, [](X) { output({1}, f32); });
  check_mistake("first value fixes", 2, [](X) {
    Var scalar = 0;
    scalar = arange(4);
  });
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

}  // namespace kiln::test
