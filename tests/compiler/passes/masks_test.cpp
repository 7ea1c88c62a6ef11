#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <random>

#include "compiler/inspect.h"
#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

constexpr int64_t side = 64, steps = 4;

/// One comparison of a key's place with a limit, which follows the row and stops at a bound.
struct Comparison {
  int order, slope, clamp;

  explicit Comparison(std::mt19937& engine)
      : order(static_cast<int>(engine() % 4)),
        slope(static_cast<int>(engine() % 3) - 1),
        clamp(static_cast<int>(engine() % 3)) {}

  Value of(const Value& row, const Value& key, const Value& shift, const Value& bound) const {
    const Value free = slope == 0 ? shift : slope > 0 ? shift + row : shift - row;
    const Value limit = clamp == 0   ? free
                        : clamp == 1 ? minimum(free, bound)
                                     : maximum(free, bound);
    return order == 0   ? key < limit
           : order == 1 ? key <= limit
           : order == 2 ? key > limit
                        : key >= limit;
  }

  bool holds(int64_t row, int64_t key, int64_t shift, int64_t bound) const {
    const int64_t free = static_cast<int32_t>(row * slope + shift);
    const int64_t limit = std::array{free, std::min(free, bound), std::max(free, bound)}[clamp];
    return std::array{(key < limit), (key <= limit), (key > limit), (key >= limit)}[order];
  }
};

TEST_CASE("a mask is skipped only where it hides nothing, however it is written") {
  Device& device = has_gpu() ? gpu() : simulator();
  const Array ones(device, f16, {side, 16 * steps}, std::vector<double>(side * 16 * steps, 1));
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 engine(seed);
    const Comparison first(engine), second(engine);
    const bool needs_both = seed % 2, is_inverted = seed / 2 % 2;
    const Kernel kernel = jit([=](Tensor x, Tensor numbers) {
      const Tensor y = output({numbers.dim(0), side, side}, f32);
      launch({.grid = {numbers.dim(0)}}, [&] {
        const auto number = [&](int place) { return load(numbers[block(0)][place]); };
        const Value shift = number(0), other_shift = number(1), bound = number(2);
        Var sum = zeros({side, side}, f32);
        for (Value k : range(x.dim(1) / 16)) {
          const Value part = load(x.tile({side, 16}, {0, k}));
          const Value scores = mma(part, transpose(part), zeros({side, side}, f32));
          const Value row = iota({side, 1}, 0), key = k * side + iota({1, side}, 1);
          const Value a = first.of(row, key, shift, bound),
                      b = second.of(row, key, other_shift, bound);
          const Value mask = needs_both ? a && b : a || b;
          sum = 2 * sum + (is_inverted ? where(mask, 0, scores) : where(mask, scores, 0));
        }
        store(y.tile({side, side}, {block(0), 0, 0}), sum);
      });
    });

    // A wrong test shows where a limit is beside a tile's corner, or wraps around.
    std::vector<int64_t> numbers;
    std::vector<double> expected;
    const auto near_corner = [&]() -> int64_t {
      const int64_t draw = engine();
      return draw % 16 == 0 ? (draw & 16 ? INT32_MAX - 9 : INT32_MIN + 9)
                            : draw / 16 % 7 * side - side + draw / 256 % 5 - 2;
    };
    constexpr int64_t blocks = 48;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t shift = near_corner(), other_shift = near_corner(), bound = near_corner();
      numbers.insert(numbers.end(), {shift, other_shift, bound});
      for (int64_t i = 0; i < side * side; ++i) {
        double sum = 0;
        for (int64_t key = i % side; key < steps * side; key += side) {
          const bool a = first.holds(i / side, key, shift, bound),
                     b = second.holds(i / side, key, other_shift, bound);
          sum = 2 * sum + ((needs_both ? a && b : a || b) == is_inverted ? 0 : 16);
        }
        expected.push_back(sum);
      }
    }
    INFO("seed " << seed);
    const Array table(device, i32, {blocks, 3}, numbers);
    const bool is_right = run(kernel, device, ones, table)[0].doubles() == expected;
    CHECK(is_right);
    CHECK(std::ranges::any_of(
        detail::explain_decisions(kernel.ir(device.target(), call_with(ones, table))),
        [](const std::string& line) { return line.find("mask is skipped") != line.npos; }));
  }
}

}  // namespace
}  // namespace kiln
