// Indices that count up become axes of a window, and reach the same elements as before.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <numeric>
#include <random>

#include "compiler/inspect.h"
#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

constexpr int64_t height = 8, width = 32, rows = 21, columns = 56;

/// An index is the run-time start plus each step times the place in the tile.
struct Index {
  int down = 0, across = 0;
  DType type = i32;

  Value from(const Value& start) const {
    Value index = cast(start, type);
    for (const auto& [step, place] :
         {std::pair(down, iota({height, 1}, 0)), {across, iota({1, width}, 1)}})
      if (step != 0)
        index = step == 1 ? index + place : step == -1 ? index - place : index + step * place;
    return index;
  }
};

/// Gathers from `x` without its first row and eight columns, and adds 1 there in `counts`.
Tensor visit(Tensor x, Tensor counts, Scalar<i32> row, Scalar<i32> column, Index y, Index z) {
  Tensor found = output({height, width}, f32);
  launch({}, [&] {
    const auto places = [&](const Tensor& all) {
      return elements(all.slice(0, 1, all.dim(0)).slice(1, 8, all.dim(1)),
                      {broadcast_to(y.from(row), {height, 1 + (y.across != 0) * (width - 1)}),
                       broadcast_to(z.from(column), {1 + (z.down != 0) * (height - 1), width})});
    };
    store(found.tile({height, width}, {0, 0}), load(places(x), {.padding = -1}));
    atomic_add(places(counts), 1, {.order = Order::relaxed});
  });
  return found;
}

TEST_CASE("affine indices reach the host's elements, and are folded where rows are contiguous") {
  std::vector<double> xs(rows * columns);
  std::iota(xs.begin(), xs.end(), 0);
  const Array x(simulator(), f32, {rows, columns}, xs);
  std::mt19937 engine(1);
  for (int trial = 0; trial < 24; ++trial) {
    const auto step = [&](int usual) {
      return engine() % 3 > 0 ? usual : static_cast<int>(engine() % 4) - 1;
    };
    const DType type = trial % 3 == 0 ? i64 : i32;
    const Index y{step(1), step(0), type}, z{step(0), step(1), type};
    const Kernel kernel = jit(visit, y, z);
    INFO("steps " << y.down << " " << y.across << " " << z.down << " " << z.across);
    for (const auto [row, column] :
         {std::pair(0, 0), {-3, -5}, {15, 27}, {2, INT32_MAX - 4}, {INT32_MIN, 3}}) {
      std::vector<double> expected(height * width, -1), visits(xs.size());
      const Array counts(simulator(), f32, {rows, columns}, visits);
      for (int64_t i = 0; i < height * width; ++i) {
        const int64_t r = row + i / width * y.down + i % width * y.across + 1,
                      c = column + i / width * z.down + i % width * z.across + 8;
        if (r < 1 || r >= rows || c < 8 || c >= columns) continue;
        expected[i] = xs[r * columns + c];
        ++visits[r * columns + c];
      }
      CHECK((run(kernel, simulator(), x, counts, row, column)[0].doubles() == expected));
      CHECK((counts.doubles() == visits));
    }
    const bool is_folded = std::ranges::any_of(
        detail::explain_decisions(kernel.ir("sm_90a", call_with(x, x, 0, 0))),
        [](const std::string& line) { return line.find("count up") != std::string::npos; });
    if (y.across == 0 && z.down == 0) CHECK(is_folded == (z.across == 1));
  }
}

}  // namespace
}  // namespace kiln
