// Kernels with no product: their loops fetch ahead, and their layouts follow what costs most.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "compiler/inspect.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"
#include "tests/compiler/passes/spellings.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<double>;

std::string decisions_of(const Kernel& kernel, const Array& x) {
  std::string text;
  for (const std::string& line : detail::explain_decisions(kernel.ir("sm_90a", call_with(x))))
    text += line + "\n";
  return text;
}

Device& device() { return has_gpu() ? gpu() : simulator(); }

/// All below zero, so that a padding of zero would be the greatest.
Numbers negative_numbers(int64_t count) {
  Numbers numbers(count);
  for (int64_t i = 0; i < count; ++i) numbers[i] = static_cast<double>(-1 - i * 7919 % 100'003);
  return numbers;
}

TEST_CASE("each spelling of a loop over a row is prefetched, and keeps its padding") {
  const Loop form = GENERATE(Loop::counted, Loop::leaves_first, Loop::leaves_last);
  const Offset offset = GENERATE(Offset::multiplied, Offset::shifted, Offset::carried);
  const Kernel kernel = jit(spelled_row_maximum, form, offset, 0);
  for (const int64_t length : {4, 1024, 1028, 7300}) {
    const Numbers xs = negative_numbers(3 * length);
    Numbers expected(3, -infinity);
    for (int64_t i = 0; i < 3 * length; ++i)
      expected[i / length] = std::max(expected[i / length], xs[i]);
    const Array x(device(), f32, {3, length}, xs);
    CHECK(run(kernel, device(), x)[0].doubles() == expected);
    CHECK_THAT(decisions_of(kernel, x),
               ContainsSubstring("load pipelined") && ContainsSubstring("copy by cp.async"));
  }
}

TEST_CASE("a stream that is not prefetched says why") {
  const Array even(device(), f32, {3, 4096}), odd(device(), f32, {3, 4097});
  const auto with_stages = [](int stages) {
    return jit(spelled_row_maximum, Loop::counted, Offset::multiplied, stages);
  };
  CHECK_THAT(decisions_of(with_stages(0), odd), ContainsSubstring("not known to be aligned"));
  CHECK_THAT(decisions_of(with_stages(1), even), ContainsSubstring("asked for one stage"));
}

TEST_CASE("a very long kernel is cut into basic blocks, and its values live across them") {
  constexpr int64_t count = 300, width = 1024;
  const Kernel kernel = jit([](Tensor x) {
    const Tensor y = output({width}, f32);
    launch({.warps = 4}, [&] {
      Value top = full({width}, -infinity, f32);
      for (int64_t i = 0; i < count; ++i) top = maximum(top, load(x.tile({width}, {i})) + i);
      store(y.tile({width}, {0}), top);
    });
    return y;
  });
  const Numbers xs = negative_numbers(count * width);
  Numbers expected(width, -infinity);
  for (int64_t i = 0; i < count; ++i)
    for (int64_t j = 0; j < width; ++j)
      expected[j] = std::max(expected[j], xs[i * width + j] + static_cast<double>(i));
  const Array x(device(), f32, {count * width}, xs);
  CHECK(run(kernel, device(), x)[0].doubles() == expected);
  CHECK_THAT(kernel.variant("sm_90a", call_with(x))->ptx, ContainsSubstring("%nctaid.x"));
}

TEST_CASE("a tile that meets two layouts takes the one of its loop") {
  constexpr int64_t side = 64, steps = 5;
  const Kernel kernel = jit([](Tensor x) {
    const Tensor y = output({side, side}, f32);
    launch({.warps = 4, .stages = 1}, [&] {
      Var total = load(x.tile({side, side}, {0, 0}));
      for (const Value& k : range(1, cdiv(x.dim(0), side)))
        total += transpose(load(x.tile({side, side}, {k, 0})));
      store(y.tile({side, side}, {0, 0}), total);
    });
    return y;
  });
  const Numbers xs = negative_numbers(steps * side * side);
  Numbers expected(xs.begin(), xs.begin() + side * side);
  for (int64_t i = side * side; i < std::ssize(xs); ++i)
    expected[i % side * side + i / side % side] += xs[i];
  const Array x(device(), f32, {steps * side, side}, xs);
  CHECK(run(kernel, device(), x)[0].doubles() == expected);

  const std::string passes[] = {"clean", "infer-layouts"};
  const std::string ir = detail::run_passes(kernel.ir("sm_90a", call_with(x)), "ir", passes, false);
  const size_t start = ir.find("scf.for");
  CHECK_THAT(ir.substr(start, ir.find("scf.yield", start) - start),
             ContainsSubstring("arith.addf") && !ContainsSubstring("kiln.convert"));
}

}  // namespace
}  // namespace kiln::test
