#include "runtime/bundle.h"
#include "runtime/sim/simulator.h"
#include "tests/dsl/support.h"

namespace kiln::test {

namespace {

Value sum_over(const Value& begin, const Value& end, const Value& step) {
  Var total = 0;
  for (Value i : range(begin, end, step)) total += i;
  return total;
}

void count_up(Var& counter) { counter += 1; }

}  // namespace

TEST_CASE("ranges step up or down, by constants or by run-time values") {
  check_tiles({list(i32, {-3})}, [](const Values& v) -> Claims {
    const Value step = reshape(v[0], {});
    return {
        {sum_over(9, -1, step), Numbers{18}},   {sum_over(5, 10, step), Numbers{0}},
        {sum_over(9, -1, -3), Numbers{18}},     {sum_over(step, 7, -step), Numbers{6}},
        {sum_over(1, 9, step + 3), Numbers{0}},
    };
  });
}

TEST_CASE("ranges take bounds of any integer types, up to their extremes") {
  const auto count = [](const Value& begin, const Value& end, const Value& step) {
    Var iterations = cast(0, i32);
    for (auto _ : range(begin, end, step)) iterations += 1;
    return Value(iterations);
  };
  for (const DType type : {u8, u16, u32, u64, i64})
    check_tiles({list(type, {9}), list(type, {3}), list(i32, {-3})}, [](const Values& v) -> Claims {
      const Value nine = reshape(v[0], {}), three = reshape(v[1], {}), back = reshape(v[2], {});
      const auto total = [](const Value& begin, const Value& end, const Value& step) {
        return cast(sum_over(begin, end, step), i32);
      };
      return {{total(three, nine, three), Numbers{9}}, {total(nine, three, -2), Numbers{21}},
              {total(nine, three, back), Numbers{15}}, {total(nine, -1, back), Numbers{18}},
              {total(three, nine, back), Numbers{0}},  {total(back, nine, 5), Numbers{6}}};
    });
  check_tiles({list(i32, {0x1p31 - 1}), list(u64, {0x1p63L})}, [&](const Values& v) -> Claims {
    const Value most = reshape(v[0], {}), half = reshape(v[1], {});
    return {{count(most - 3, most, 2), Numbers{2}},
            {count(0, most, 1 << 30), Numbers{2}},
            {count(-most, most, most), Numbers{2}},
            {count(most, -most - 1, -most - 1), Numbers{2}},
            {count(half - 2, half + 3, 1), Numbers{5}},
            {count(half + 3, 0, -(int64_t{1} << 62)), Numbers{3}}};
  });
}

TEST_CASE("while loops and early exits carry scalars and tiles") {
  check_tiles({list(i32, {27}), list(f16, {1, 2, 3})}, [](const Values& v) -> Claims {
    Var n = reshape(v[0], {}), steps = 0, tile = v[1], visited = 0;
    for (auto _ : loop()) {
      leave_if(n == 1);
      for (auto _ : when(n % 2 == 0)) n = n / 2;
      for (auto _ : otherwise()) n = 3 * n + 1;
      steps += 1;
    }
    for (Value i : range(100)) {
      tile *= 2;
      for (Value j : range(100)) {
        for (auto _ : when(i > 0)) leave_if(j == i);
        visited += 1;
      }
      leave_if(max(tile) > 20);
      tile += 1;
    }
    return {{steps, Numbers{111}}, {tile, {14, 22, 30}}, {visited, Numbers{103}}};
  });
}

TEST_CASE("variables in structs and called functions survive a branch") {
  const auto body = [](const Tensors& t) {
    struct {
      Var s = 0, calls = 0, kept = 7;
    } state;
    for (auto _ : when(thread() == 0)) store(t[0][0], state.s);
    state.s = 1;
    for (auto _ : when(thread() == 0)) store(t[0][1], state.s);
    for (auto _ : when(load(t[0][4]) > state.kept)) count_up(state.calls);
    for (auto _ : when(load(t[0][4]) < state.kept)) count_up(state.calls);
    store(t[0][2], state.calls);
    store(t[0][3], state.kept);
  };
  check_block({list(i32, {9, 9, 9, 9, 9})}, body, {0, 1, 1, 7, 9});
}

TEST_CASE("a host program runs launches in order and side by side, with workspace") {
  const auto program = [](const Tensors& t) {
    const Tensor total = workspace({}, i32, {.zeroed = true}), doubled = workspace({3}, i32);
    launch({.grid = {2, 3, 4}},
           [&] { atomic_add(total, block(0) + 10 * block(1) + 100 * block(2) + block_count(1)); });
    launch({.beside_previous = true},
           [&] { store(doubled.tile({4}, {0}), 2 * load(t[0].tile({4}, {0}))); });
    launch({}, [&] { store(t[0].tile({4}, {0}), load(doubled.tile({4}, {0})) + load(total)); });
    launch({.grid = t[0].dim(0) - 3}, [&] { store(t[0][0], -1); });
  };
  check_program({list(i32, {1, 2, 3})}, program, {3926, 3928, 3930});
}

TEST_CASE("choose and specialize make variants, and require refuses a call") {
  const Kernel kernel = jit([](Tensor x, Scalar<f16> scale, int offset) {
    require(x.dim(0) < 100, "x is too long");
    const Tensor y = output({3}, f32);
    const Values facts = {choose(x.dim(0) > 4) ? 1 : 0, choose_extent(x.dim(0), 64) + offset,
                          specialize(x.dim(0) % 2) * scale};
    launch({}, [&] { store(y.tile({3}, {0}), tile_of({3}, facts, f32)); });
  });
  for (Device* device : devices()) {
    const auto facts = [&](int64_t length) {
      return run(kernel, *device, Array(*device, f32, {length}), 42.0, 1000)[0].floats();
    };
    CHECK(facts(4) == std::vector<float>{0, 1004, 0});
    CHECK(facts(9) == std::vector<float>{1, 1012, 42});
    CHECK(facts(11) == std::vector<float>{1, 1012, 42});
    CHECK_THROWS_AS(facts(100), Error);
  }
  CHECK(kernel.known_variants().size() == 2);
}

TEST_CASE("choose_or makes variants, but not in a bundle for every size") {
  const Kernel kernel = jit([](Tensor x) {
    const Tensor y = output({1}, i32);
    const bool is_long = choose_or(x.dim(0) > 4, false);
    launch({}, [&] { store(y[0], is_long ? 1 : 0); });
  });
  const Array x(simulator(), f32, {8});
  CHECK(run(kernel, simulator(), x)[0].doubles()[0] == 1);
  CHECK(run(kernel, simulator(), Array(simulator(), f32, {4}))[0].doubles()[0] == 0);
  using enum BundleWriter::Branches;
  for (const auto branches : {all, taken}) {
    BundleWriter writer;
    writer.add(kernel, simulator().target(), call_with(x), branches);
    const Module module = parse_bundle(writer.bytes());
    CHECK(run(module[kernel.name()], simulator(), x)[0].doubles()[0] == (branches == taken));
  }
}

TEST_CASE("print shows scalars and tiles, and check stops the kernel at its line") {
  std::string printed;
  const auto device = make_simulator({.print = [&](std::string_view text) { printed += text; }});
  const Kernel kernel = kernel_of(1, [](const Tensors& t) {
    launch({}, [&] {
      const Value x = load(t[0].tile({2}, {0}));
      CHECK(to_string(x).starts_with("f32[2]"));
      print("100% {} and {}", {sum(x), t[0].dim(0)});
      print("x {}", {x});
      check(x > 0, "x must be positive");
    });
  });
  launch_on(*device, kernel, {upload(*device, list(f32, {1.5, 2}))});
  for (const char* line : {"100% 3.5 and 2\n", "x 1.5\n", "x 2\n"})
    CHECK(printed.find(line) != std::string::npos);
  try {
    launch_on(*device, kernel, {upload(*device, list(f32, {1, -2}))});
    FAIL("the check let a negative number pass");
  } catch (const Error& error) {
    printed += error.what();
  }
  CHECK(printed.find("x must be positive") != std::string::npos);
  CHECK(printed.find("control_test.cpp:") != std::string::npos);
}

}  // namespace kiln::test
