// Loops of many forms, compiled with pipelines and without, must agree with the host exactly.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>
#include <regex>

#include "compiler/inspect.h"
#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<double>;

constexpr int64_t side = 64;

Device& device_for(const std::string& target) {
  static const std::unique_ptr<Device> ampere = make_simulator({.target = "sm_80"});
  return target == "sm_80" ? *ampere : has_gpu() ? gpu() : simulator();
}

/// Small integers, whose products and sums are exact.
Numbers random_numbers(int64_t count) {
  static std::mt19937 engine(1);
  Numbers numbers(count);
  for (double& number : numbers) number = static_cast<int>(engine() % 7) - 3;
  return numbers;
}

/// The sum over k < depth of term(i, j, k), for each i and j below `side`.
Numbers product_of(int64_t depth, const std::function<double(int64_t, int64_t, int64_t)>& term) {
  Numbers result(side * side);
  for (int64_t index = 0; index < side * side; ++index)
    for (int64_t k = 0; k < depth; ++k) result[index] += term(index / side, index % side, k);
  return result;
}

using Step =
    std::function<Value(const Tensor& a, const Tensor& b, const Value& k, const Value& acc)>;

/// One tile of a product, with `step` for the loop's body.
Kernel loop_of(const Step& step, int stages = 0) {
  return jit([=](Tensor a, Tensor b) {
    Tensor c = output({side, side}, f32);
    launch({.stages = stages}, [&] {
      Var acc = zeros({side, side}, f32);
      for (Value k : range(cdiv(a.dim(1), side))) acc = step(a, b, k, acc);
      store(c.tile({side, side}, {0, 0}), acc);
    });
  });
}

Tensor left(const Tensor& a, const Value& k) { return a.tile({side, side}, {0, k}); }
Tensor right(const Tensor& b, const Value& k) { return b.tile({side, side}, {k, 0}); }
Value plain(const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
  return mma(left(a, k), right(b, k), acc);
}

struct Operands {
  Operands(const std::string& target, int64_t inner) : device(device_for(target)), depth(inner) {}

  double x(int64_t i, int64_t k) const { return xs[i * depth + k]; }
  double y(int64_t k, int64_t j) const { return ys[k * side + j]; }
  Numbers run_with(const Kernel& kernel) const { return run(kernel, device, a, b)[0].doubles(); }
  std::string decisions(const Kernel& kernel) const {
    std::string text;
    for (const std::string& line :
         detail::explain_decisions(kernel.ir(device.target(), call_with(a, b))))
      text += line + "\n";
    return text;
  }

  Device& device;
  int64_t depth;
  Numbers xs = random_numbers(side * depth), ys = random_numbers(depth * side);
  Array a{device, f16, {side, depth}, xs}, b{device, f16, {depth, side}, ys};
};

TEST_CASE("each count of iterations is right, from none to past the stages") {
  const std::string target = GENERATE("sm_80", "sm_90a");
  for (const int stages : {1, 2, 3}) {
    const Kernel kernel = loop_of(plain, stages);
    for (const int64_t depth : {0, 64, 128, 192, 200, 456}) {
      const Operands in(target, depth);
      CHECK(in.run_with(kernel) ==
            product_of(depth, [&](auto i, auto j, auto k) { return in.x(i, k) * in.y(k, j); }));
    }
  }
}

TEST_CASE(
    "a product of a computed operand runs on into the next iteration, for odd and even counts") {
  const Kernel kernel = loop_of(
      [](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
        return mma(load(left(a, k)) + cast(k, f16), right(b, k), acc);
      },
      2);
  for (const int64_t depth : {0, 64, 128, 192, 256, 320}) {
    const Operands in("sm_90a", depth);
    CHECK(in.run_with(kernel) == product_of(depth, [&](auto i, auto j, auto k) {
            const int64_t iteration = k / side;
            return (in.x(i, k) + iteration) * in.y(k, j);
          }));
    const auto variant = kernel.variant("sm_90a", call_with(in.a, in.b));
    CHECK(std::regex_search(variant->ptx, std::regex(R"(wgmma.wait_group\S*\s+1)")));
    CHECK(variant->warnings.empty());
  }
}

TEST_CASE("loops of other forms are pipelined too") {
  const Operands in(GENERATE("sm_80", "sm_90a"), 320);
  const auto check = [&](const Step& step,
                         const std::function<double(int64_t, int64_t, int64_t)>& term) {
    const Kernel kernel = loop_of(step, 3);
    CHECK(in.run_with(kernel) == product_of(in.depth, term));
    CHECK_THAT(in.decisions(kernel),
               ContainsSubstring("pipelined in 3 stages") && !ContainsSubstring("not pipelined"));
  };
  SECTION("two products that share an operand") {
    check(
        [](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
          const Value shared_operand = load(left(a, k));
          return mma(shared_operand, transpose(load(left(a, k))),
                     mma(shared_operand, right(b, k), acc));
        },
        [&](auto i, auto j, auto k) { return in.x(i, k) * (in.y(k, j) + in.x(j, k)); });
  }
  SECTION("operands that are scaled first") {
    check([](const Tensor& a, const Tensor& b, const Value& k,
             const Value& acc) { return mma(load(left(a, k)) * 2, load(right(b, k)) + 1, acc); },
          [&](auto i, auto j, auto k) { return in.x(i, k) * 2 * (in.y(k, j) + 1); });
  }
  SECTION("a padding that is not zero") {
    const Kernel kernel = loop_of(
        [](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
          return mma(load(left(a, k), {.padding = 2}), load(right(b, k), {.padding = 3}), acc);
        },
        3);
    const Operands cut(std::string(in.device.target()), 5 * side - 8);
    CHECK(cut.run_with(kernel) == product_of(5 * side, [&](auto i, auto j, auto k) {
            return k < cut.depth ? cut.x(i, k) * cut.y(k, j) : 6;
          }));
    CHECK_THAT(in.decisions(kernel), !ContainsSubstring("not pipelined"));
  }
  SECTION("an edge within a run, beside a tile that no asynchronous copy can fetch") {
    check(
        [](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
          return mma(left(a.slice(1, 0, 203), k), b.window({side, side}, {k * side, 1}), acc);
        },
        [&](auto i, auto j, auto k) {
          return k < 203 && j + 1 < side ? in.x(i, k) * in.y(k, j + 1) : 0;
        });
  }
  SECTION("gathered rows") {
    check(
        [](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
          return mma(a.tile({1, side}, {0, k}).take(0, arange(side) * 5 % side), right(b, k), acc);
        },
        [&](auto i, auto j, auto k) { return in.x(i * 5 % side, k) * in.y(k, j); });
  }
  SECTION("steps that a condition skips") {
    check(
        [](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
          Var next = acc;
          for (auto _ : when(k % 3 != 1)) next = plain(a, b, k, acc);
          return Value(next);
        },
        [&](auto i, auto j, auto k) { return k / side % 3 != 1 ? in.x(i, k) * in.y(k, j) : 0; });
  }
}

TEST_CASE("a loop that stores what it later loads stays in order, and says why") {
  const Operands in("sm_90a", 256);
  const Kernel kernel =
      loop_of([](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
        store(right(b, k + 1), load(right(b, k)));
        return plain(a, b, k, acc);
      });
  CHECK(in.run_with(kernel) == product_of(in.depth, [&](auto i, auto j, auto k) {
          return in.x(i, k) * in.y(k % side, j);
        }));
  CHECK_THAT(in.decisions(kernel),
             ContainsSubstring("pipelining_test.cpp:") &&
                 ContainsSubstring("not pipelined: the launch also writes to this tensor"));
}

/// A number of tiles that follows from the count `n` and from the loop's counter `k`.
struct Place {
  int64_t of_n, of_k, constant;

  auto operator()(const auto& n, const auto& k) const { return n * of_n + k * of_k + constant; }
};

/// Runs `n` iterations from `first`. Each multiplies by one tile of a tensor, and then overwrites
/// another. Gives whether the loads were pipelined.
bool check_in_place(const Place& first, const Place& read, const Place& written) {
  constexpr int64_t n = 3, tiles = 4 * n;
  const Operands in("sm_90a", tiles * side);
  const Kernel kernel = jit([=](Tensor a, Tensor b) {
    const Tensor c = output({side, side}, f32);
    const Value count = a.dim(1) / (4 * side);
    launch({.stages = 3}, [&] {
      Var acc = zeros({side, side}, f32);
      for (Value k : range(first(count, 0), first(count, 0) + count)) {
        acc = mma(left(a, 0), right(b, read(count, k)), acc);
        store(right(b, written(count, k)), 4);
      }
      store(c.tile({side, side}, {0, 0}), acc);
    });
  });
  Numbers memory = in.ys, expected(side * side);
  for (int64_t k = first(n, 0); k < first(n, 0) + n; ++k) {
    const int64_t from = read(n, k), to = written(n, k);
    if (from >= 0 && from < tiles)
      std::ranges::transform(expected,
                             product_of(side,
                                        [&](auto i, auto j, auto d) {
                                          return in.x(i, d) * memory[(from * side + d) * side + j];
                                        }),
                             expected.begin(), std::plus());
    if (to >= 0 && to < tiles) std::fill_n(memory.begin() + to * side * side, side * side, 4);
  }
  CHECK(in.run_with(kernel) == expected);
  CHECK(in.b.doubles() == memory);
  return in.decisions(kernel).find("the launch also writes") == std::string::npos;
}

TEST_CASE("loads move only where the ranges of a tensor that are read and written are apart") {
  CHECK(check_in_place({}, {0, 1, 0}, {1, 1, 0}));
  CHECK(check_in_place({1, 0, 0}, {0, 1, 0}, {-1, 1, 0}));
  CHECK(check_in_place({}, {1, -1, -1}, {1, 2, 0}));
  CHECK_FALSE(check_in_place({}, {1, 1, -1}, {0, 1, 0}));
  CHECK_FALSE(check_in_place({1, 0, 0}, {0, 1, 0}, {0, 1, 1}));
  std::mt19937 engine(1);
  const auto pick = [&](int least, int most) {
    return least + static_cast<int>(engine() % (most - least + 1));
  };
  for (int trial = 0; trial < 16; ++trial) {
    INFO("trial " << trial);
    const Place first{pick(0, 1), 0, pick(-1, 1)}, read{pick(0, 1), 1, pick(-1, 1)};
    check_in_place(first, read, {pick(0, 2), pick(-1, 2), pick(-1, 1)});
  }
}

/// Six iterations in a nest, of 0, 1, 2, 2, 3 and 4 steps. Each stores the sums of its first row,
/// in the row that a `Var` counts, after `meddle` has seen them.
Kernel uneven_iterations(const std::function<Value(const Value& acc, Var& carried)>& meddle) {
  return jit([=](Tensor a, Tensor b) {
    Tensor c = output({6, side}, f32);
    launch({.stages = 3}, [&] {
      Var row = 0, carried = zeros({side, side}, f32);
      for (Value i : range(4)) {
        for (Value j : range(i)) {
          independent_trips();
          Var acc = zeros({side, side}, f32);
          for (Value k : range(i + j - 1)) acc = plain(a, b, k, acc);
          store(c.tile({1, side}, {row, 0}), slice(meddle(acc, carried), 0, 0, 1));
          row += 1;
        }
      }
    });
  });
}

TEST_CASE("two consumers take independent iterations in turn, unless one needs another's result") {
  const Operands in("sm_90a", 256);
  Numbers each, running;
  for (const int64_t steps : {0, 1, 2, 2, 3, 4}) {
    const Numbers all =
        product_of(steps * side, [&](auto i, auto j, auto k) { return in.x(i, k) * in.y(k, j); });
    each.insert(each.end(), all.begin(), all.begin() + side);
  }
  for (int64_t i = 0; i < std::ssize(each); ++i)
    running.push_back(each[i] + (i < side ? 0 : running[i - side]));

  const Kernel apart = uneven_iterations([](const Value& acc, Var&) { return acc; });
  CHECK(in.run_with(apart) == each);
  CHECK_THAT(in.decisions(apart), ContainsSubstring("two consumers take the iterations in turn"));
  const Kernel chained = uneven_iterations([](const Value& acc, Var& carried) {
    carried += acc;
    return Value(carried);
  });
  CHECK(in.run_with(chained) == running);
  CHECK_THAT(in.decisions(chained), ContainsSubstring("do not take turns: a Var carries"));
}

TEST_CASE("consumers that take turns each count their threads from 0") {
  const Operands in("sm_90a", 64);
  const Kernel kernel = jit([](Tensor a, Tensor b) {
    const Tensor marks = output({4}, i32), c = output({4, side, side}, f32);
    launch({}, [&] {
      for (Value i : range(4)) {
        independent_trips();
        store(c.tile({side, side}, {i, 0, 0}), plain(a, b, 0, zeros({side, side}, f32)));
        for (auto _ : when(thread() == 37)) store(marks[i], i + 10 * warp());
      }
    });
  });
  CHECK(in.run_with(kernel) == Numbers{10, 11, 12, 13});
  CHECK_THAT(in.decisions(kernel), ContainsSubstring("two consumers take the iterations in turn"));
}

TEST_CASE("operands are not read before a flag from outside the launch says that they are ready") {
  const Operands in("sm_90a", 128);
  const Kernel kernel =
      loop_of([](const Tensor& a, const Tensor& b, const Value& k, const Value& acc) {
        const Tensor flag = b.view(i16)[0][0];
        for (auto _ : loop()) leave_if(load(flag, {.order = Order::acquire}) != 1);
        return mma(left(a, k), left(a, k), acc);
      });
  CHECK_THAT(in.decisions(kernel), ContainsSubstring("waits for a flag from outside"));
  CHECK_THAT(kernel.variant("sm_90a", call_with(in.a, in.b))->ptx, !ContainsSubstring(".nc"));
}

TEST_CASE("a result whose rows end within 16 bytes leaves what follows them alone") {
  const Operands in("sm_90a", 64);
  constexpr int64_t columns = 50;
  for (const bool by_copy : {false, true}) {
    const Kernel kernel = jit([=](Tensor a, Tensor b) {
      const Tensor c = output({side, b.dim(1)}, f16);
      launch({}, [&] {
        const Value result = cast(plain(a, b, 0, zeros({side, side}, f32)), f16);
        const Tensor staged = shared({side, side}, f16), place = c.tile({side, side}, {0, 0});
        store(by_copy ? staged : place, result);
        if (by_copy) wait(copy(staged, place));
      });
    });
    const Array whole(in.device, f16, {side, side}, Numbers(side * side, 999));
    const auto first_columns = [&](const Array& x) {
      return x.strided({side, columns}, {side, 1});
    };
    kernel.launch(in.device, call_with(in.a, first_columns(in.b), first_columns(whole)));
    CHECK(whole.doubles() == product_of(side, [&](auto i, auto j, auto k) {
            return j < columns ? in.x(i, k) * in.y(k, j) : k == 0 ? 999 : 0;
          }));
  }
}

TEST_CASE(
    "stages and the slices of a store leave room for shared memory that only later passes ask "
    "for") {
  const Operands in("sm_90a", 320);
  constexpr int64_t wide = 128;
  const int64_t step = GENERATE(64, 96);
  // Adding a tile to its transpose takes it through 64 KiB of shared memory.
  const Kernel kernel = jit([=](Tensor a, Tensor b) {
    const Tensor c = output({side, b.dim(1)}, f16);
    launch({.warps = 8}, [&] {
      Var acc = zeros({wide, wide}, f32);
      for (Value k : range(cdiv(a.dim(1), step)))
        acc = mma(a.tile({wide, step}, {0, k}), b.tile({step, wide}, {k, 0}), acc);

      store(c.tile({wide, wide}, {0, 0}), cast(acc + transpose(acc), f16));
    });
  });
  CHECK(in.run_with(kernel) == product_of(in.depth, [&](auto i, auto j, auto k) {
          return in.x(i, k) * in.y(k, j) + in.x(j, k) * in.y(k, i);
        }));
  CHECK_THAT(in.decisions(kernel), ContainsSubstring("load pipelined"));
}

TEST_CASE("stages that do not fit are refused with their sizes") {
  CHECK_THROWS_WITH(
      Operands("sm_90a", 64).run_with(loop_of(plain, 16)),
      ContainsSubstring("pipelining_test.cpp:") && ContainsSubstring("bytes of shared memory"));
}

}  // namespace
}  // namespace kiln
