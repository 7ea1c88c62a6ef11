#include <catch2/catch_test_macros.hpp>
#include <random>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

TEST_CASE("division by a number that the host knows is exact, for all signs and sizes") {
  static constexpr int64_t count = 512, low = INT32_MIN, high = INT32_MAX;
  const Kernel kernel = jit([](Tensor x, Scalar<i32> divisor) {
    const Tensor y = output({2, count}, i32);
    launch({}, [&] {
      const Value dividends = load(x.tile({count}, {0}));
      store(y.tile({count}, {0, 0}), dividends / divisor);
      store(y.tile({count}, {1, 0}), dividends % divisor);
    });
  });
  Device& device = has_gpu() ? gpu() : simulator();
  std::mt19937 engine(1);
  const auto any_size = [&] { return int64_t{static_cast<int32_t>(engine())} >> engine() % 31; };
  std::vector<int64_t> divisors{1, 2, 3, -3, 7, 641, 65536, 65537, high, low, low + 1};
  while (divisors.size() < 40) divisors.push_back(any_size() | 2);
  for (const int64_t divisor : divisors) {
    std::vector<int64_t> x{0, low, high}, expected;
    // The estimate is most often wrong at a multiple and just below one.
    while (x.size() < count) x.push_back(any_size() / divisor * divisor + engine() % 3 - 1);
    for (int64_t& n : x) n = std::clamp(n, low + (divisor == -1), high);
    for (const int64_t n : x) expected.push_back(n / divisor);
    for (const int64_t n : x) expected.push_back(n % divisor);
    INFO("by " << divisor);
    CHECK(run(kernel, device, Array(device, i32, {count}, x), divisor)[0].integers() == expected);
  }
}

}  // namespace
}  // namespace kiln
